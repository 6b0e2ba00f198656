"""Loops whose state holds lists and optional values.

A list that the body only appends to is not carried, which would copy it in every iteration. The loop gathers
what each iteration appends, as it does a scan output, and the list is extended once, afterwards. Each list is
first tried in that way, and is carried only if the body turns out to need its earlier items.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from farm import ops
from farm.formats import control_flow, lists
from farm.formats.builder import Builder
from farm.formats.control_flow import Iteration
from farm.formats.lists import EarlierItemsNeeded, Pack, TensorList, Value
from farm.formats.run_time_sizes import Site
from farm.ir import Dim, DType, Node


class Pass(NamedTuple):
    """An `Iteration` whose state may hold lists."""

    condition: Node
    state: Sequence[Value]
    rows: Sequence[Node] = ()


class _Widened(Exception):
    """A carried value has taken a more general form, so the body must be converted again."""


def loop(
    builder: Builder,
    name: str,
    step: Callable[[Node, Sequence[Value]], Pass],
    limit: Node | None,
    condition: Node,
    initial: Sequence[Value],
    outer: Sequence[Node],
) -> list[Value]:
    """As `control_flow.loop`."""
    sizes, before = builder.sizes, len(builder.sizes.order)

    def alike(*values: Value) -> Sequence[Value]:
        return lists.alike(values, lambda dim: sizes.depends_on_data(dim, before))

    growing = {n: object() for n, x in enumerate(initial) if isinstance(x, TensorList) and not x.present}
    carried = {n: alike(x)[0] for n, x in enumerate(initial) if n not in growing}
    added: dict[int, Pack] = {}

    def on_tensors(count: Node, tensors: Sequence[Node]) -> Iteration:
        state = dict(zip(carried, lists.unflatten([*carried.values()], iter(tensors)), strict=True))
        state |= {n: TensorList(earlier=mark) for n, mark in growing.items()}
        result = step(count, [state[n] for n in range(len(initial))])
        added.clear()
        for n, mark in growing.items():
            grown = lists.as_list(alike(state[n], result.state[n])[1])
            if grown.present:
                raise EarlierItemsNeeded(mark)
            added.update({n: grown.pack} if grown.pack else {})
        following = []
        for n, start in carried.items():
            carried[n], end = alike(start, result.state[n])
            if lists.form_of(carried[n]) != lists.form_of(start):
                raise _Widened
            following.append(end)
        appended = [x for pack in added.values() for x in (pack.data, pack.sizes)]
        return Iteration(result.condition, lists.flatten(following), result.rows, appended)

    while True:
        try:
            tensors = lists.flatten([*carried.values()])
            results = control_flow.loop(builder, name, on_tensors, limit, condition, tensors, outer)
            break
        except _Widened:
            pass
        except EarlierItemsNeeded as error:
            if (n := next((n for n, mark in growing.items() if mark is error.args[0]), None)) is None:
                raise  # the list is an outer loop's
            del growing[n]
            [carried[n]] = alike(initial[n])

    rest = iter(results)
    final = dict(enumerate(initial)) | dict(
        zip(carried, lists.unflatten([*carried.values()], rest), strict=True)
    )
    rows = list(rest)
    for n, pack in reversed(added.items()):
        table, data, width = rows.pop(), rows.pop(), len(pack.shape) + 1
        table = sizes.reshape(table, [table.shape[0] // width, width], Site(name))
        gathered = replace(pack, data=data, sizes=table)
        final[n] = lists.as_list(initial[n]).extended(TensorList(gathered))
    return [*final.values(), *rows]


def collect(
    builder: Builder,
    name: str,
    count: Dim,
    width: int,
    items: Callable[[Node], Sequence[Node]],
    outer: Sequence[Node],
) -> list[TensorList]:
    """A list for each of the `width` results of `items`, which is given each index below `count`."""
    true = ops.constant(True, DType.BOOL)

    def step(index: Node, state: Sequence[Value]) -> Pass:
        pairs = zip(map(lists.as_list, state), items(index), strict=True)
        return Pass(true, [so_far.extended(TensorList((x,))) for so_far, x in pairs])

    limit = ops.dim_value(count, DType.INT64)
    return list(map(lists.as_list, loop(builder, name, step, limit, true, [TensorList()] * width, outer)))
