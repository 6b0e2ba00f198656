"""The search for a kernel's fastest schedule on this machine."""

from farm.workers.tuner.descent import Progress, search
from farm.workers.tuner.seeds import family, seeds_for

__all__ = ["Progress", "family", "search", "seeds_for"]
