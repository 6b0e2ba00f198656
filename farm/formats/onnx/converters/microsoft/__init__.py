"""The ops that ONNX Runtime's optimiser and quantisers write, most of them in the domain `com.microsoft`.

Each is spelt as the ops that it replaced are, so that a model shares kernels with its original.
"""

from farm.formats.converters import Converters
from farm.formats.onnx.call import Table
from farm.formats.onnx.converters.microsoft import (
    attention,
    blocks,
    fused,
    grouped,
    normalisations,
    products,
    qlinear,
)

CONVERTERS: Table = Converters(
    *(family.CONVERTERS for family in (attention, blocks, fused, grouped, normalisations, products, qlinear))
)
