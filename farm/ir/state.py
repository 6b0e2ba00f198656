"""How a graph's last inputs and outputs carry state from one run to the next.

The inputs are, in order: the user's, with random ops `RANDOM_KEY`, the `replaced` state, the `held` state,
and with any `growth` one more.
The outputs are the user's, and then the next value of each state tensor in the same order.
"""

from __future__ import annotations

import msgspec

# The reserved name of the input that holds a seed and the run's number, as a uint64[2].
RANDOM_KEY = "<random key>"


class Growth(msgspec.Struct, frozen=True):
    """The length of the caches.

    The last input has the shape `[length, spare, 0]`. It holds nothing, and gives these two symbols their
    values. Each cache has room for the `length`, the rows that a run adds, and `spare` more.
    """

    added: int | str  # the rows that a run adds, as a formula over the graph's numbered symbols


class State(msgspec.Struct, frozen=True):
    replaced: int  # tensors whose next value is written elsewhere, and takes their place after the run
    held: tuple[int | None, ...]  # tensors that are updated in place: for a cache, the axis that grows
    growth: Growth | None = None
