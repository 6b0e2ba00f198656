"""The converters of ONNX's ops, with a module for each family."""

from farm.formats.converters import Converters
from farm.formats.onnx.call import Table
from farm.formats.onnx.converters import (
    algebra,
    attention,
    bits,
    control,
    data_dependent,
    elementwise,
    generators,
    indexing,
    layers,
    microsoft,
    normalisations,
    optimisers,
    quantisation,
    ranking,
    recurrent,
    reductions,
    resizing,
    sampling,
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
            elementwise,
            generators,
            indexing,
            layers,
            microsoft,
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
            shapes,
            control,
            data_dependent,  # last, because it overrides converters of the other families
        )
    )
)
