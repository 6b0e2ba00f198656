"""The converters of ONNX's ops, with a module for each family."""

from farm.formats.converters import Converters
from farm.formats.onnx.call import Table
from farm.formats.onnx.converters import (
    algebra,
    attention,
    batched_scan,
    bits,
    classical,
    control,
    elementwise,
    generators,
    indexing,
    layers,
    microsoft,
    noise,
    normalisations,
    optimisers,
    quantisation,
    ranking,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    sifting,
    signals,
    windows,
)

CONVERTERS: Table = Converters(
    *(
        family.CONVERTERS
        for family in (
            algebra,
            attention,
            bits,
            classical,
            elementwise,
            generators,
            indexing,
            layers,
            microsoft,
            noise,
            normalisations,
            optimisers,
            quantisation,
            ranking,
            recurrent,
            reductions,
            resizing,
            sifting,
            signals,
            windows,
            sampling,
            sequences,
            shapes,
            control,
            batched_scan,  # after control, whose Scan it wraps
        )
    )
)
TAKES_LISTS = {*sequences.CONVERTERS, "Loop"}  # the operands of any other op are tensors
