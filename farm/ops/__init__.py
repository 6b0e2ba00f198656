"""Every op, defined once. Use it as a namespace: `ops.Exp(x)`, `ops.Softmax(axes)(x)`."""

from farm.ops.arithmetic import *
from farm.ops.attention import *
from farm.ops.boxes import *
from farm.ops.build import *
from farm.ops.caches import *
from farm.ops.composites import *
from farm.ops.contractions import *
from farm.ops.control import *
from farm.ops.device_layouts import *
from farm.ops.elementwise import *
from farm.ops.indexing import *
from farm.ops.layouts import *
from farm.ops.leaves import *
from farm.ops.movement import *
from farm.ops.noise import *
from farm.ops.quantised import *
from farm.ops.reductions import *
from farm.ops.reference import *
from farm.ops.sequential import *
from farm.ops.sliding import *
from farm.ops.sorting import *
from farm.ops.training import *
from farm.ops.winograd import *
