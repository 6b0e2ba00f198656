"""The formula of each composite op. The 16-bit floats are widened first, and rounded once at the end."""

from farm.workers.expanders import contractions, elementwise, gradients, optimisers, quantised, statistics
from farm.workers.expanders.registry import expand

__all__ = ["contractions", "elementwise", "expand", "gradients", "optimisers", "quantised", "statistics"]
