"""Converters of ATen's ops. `add.*` names every overload of an op, and `prims.add` is PyTorch's primitive."""

from farm.formats.converters import Converters
from farm.formats.torch.call import Table
from farm.formats.torch.converters import (
    attention,
    convolutions,
    factories,
    indexing,
    movement,
    normalisations,
    pointwise,
    pooling,
    reductions,
)

_MODULES = (
    attention,
    convolutions,
    factories,
    indexing,
    movement,
    normalisations,
    pointwise,
    pooling,
    reductions,
)
CONVERTERS: Table = Converters(*(module.CONVERTERS for module in _MODULES))
