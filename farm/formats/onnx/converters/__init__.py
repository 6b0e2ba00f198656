"""The converters of ONNX's ops, with a module for each family."""

from farm.formats.converters import Converters
from farm.formats.onnx.call import Table
from farm.formats.onnx.converters import (
    algebra,
    attention,
    control,
    data_dependent,
    elementwise,
    generators,
    indexing,
    layers,
    microsoft,
    normalisations,
    quantisation,
    ranking,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
    signals,
    windows,
)

CONVERTERS: Table = Converters(
    *(
        family.CONVERTERS
        for family in (
            algebra,
            attention,
            elementwise,
            generators,
            indexing,
            layers,
            microsoft,
            normalisations,
            quantisation,
            ranking,
            recurrent,
            reductions,
            resizing,
            signals,
            windows,
            sampling,
            shapes,
            control,
            data_dependent,  # last, because it overrides converters of the other families
        )
    )
)
