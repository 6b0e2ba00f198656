"""Building `Switch` and `Loop` nodes from Python functions that convert their bodies.

A body uses the tensors around it freely while it is converted. Afterwards, each one that it used becomes an
input of the body and an operand of the node. With `y = Exp(x)` computed outside:

    branch(builder, "if", c, then=lambda: [y + w], otherwise=lambda: [-y], outer=[y, w])

    Switch(c, y, w)    body 0: (y', w') -> Neg(y')
                       body 1: (y', w') -> Add(y', w')

A dimension that differs between the branches, or that an iteration of a loop changes, becomes a run-time
symbol. A loop that starts with a `float32[1]` and appends to it carries a `float32[loop#0]`.

A result whose rank differs between the branches is padded with leading axes of 1, and `builder.ranks` has its
real rank. What follows its first use is converted once for each rank, as the branches of another `Switch`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from farm import ops
from farm.errors import FarmError
from farm.formats import lists
from farm.formats.builder import Builder, Ranks
from farm.formats.folding import DependsOnInput
from farm.formats.input_dims import with_declared_names
from farm.formats.lists import Value
from farm.formats.run_time_sizes import Site
from farm.ir import Dim, DType, Graph, Node, parameter
from farm.ir.dims import maximum


class Iteration(NamedTuple):
    """The results of one iteration of a loop."""

    condition: Node  # a boolean scalar: whether to run another iteration
    state: Sequence[Node]  # the loop-carried values for the next iteration
    rows: Sequence[Node] = ()  # the scan outputs: each is stacked over the iterations, along a new first axis
    appended: Sequence[Node] = ()  # of any size: each gives a vector of its elements from every iteration


# Converts a loop's body, given the iteration's number, from 0, and the loop-carried values.
Step: TypeAlias = Callable[[Node, Sequence[Node]], Iteration]


def branch(
    builder: Builder,
    name: str,
    condition: Node,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]],
    outer: Sequence[Node],
) -> list[Value]:
    """The results of `then` if a boolean scalar is true, and else those of `otherwise`.

    If the condition folds to a constant, only that branch is converted. `outer` lists the tensors that the
    branches use from outside. One that is left out is computed again inside the branch.
    """
    if isinstance(known := builder.fold_scalar(condition), int):
        return list(then() if known else otherwise())
    sizes, index = builder.sizes, ops.cast(condition, DType.INT64)
    before = len(sizes.order)
    converted, equations, failures = [], [], []
    for number, convert in enumerate((otherwise, then)):
        try:
            with builder.body(outer) as effects:
                converted.append((list(convert()), tuple(effects)))
                equations.append(sizes.equations)
        except DependsOnInput:
            raise
        except FarmError as error:
            failures.append((number, error))
    if not converted:
        raise failures[-1][1]
    sizes.learn_from_branches(*equations)
    if failures:  # only a run that takes that branch fails, so the other needs no Switch
        [(number, failure)], [(values, checks)] = failures, converted
        cause = ": ".join(filter(None, (failure.place, failure.message, failure.hint))).replace("{}", "{ }")
        problem = f"it takes a branch that cannot run at these sizes: {with_declared_names(cause)}"
        sizes.require(index, 1 - number, name, problem)
        sizes.effects += checks
        return values

    is_local = partial(sizes.depends_on_data, since=before)
    (if_false, _), (if_true, _) = converted
    if len(if_false) != len(if_true):
        raise FarmError(f"the branches give {len(if_true)} and {len(if_false)} tensors")
    pairs = [lists.alike(pair, is_local) for pair in zip(if_false, if_true, strict=True)]
    branches = [
        Graph((), tuple(lists.flatten([pair[n] for pair in pairs])), effects=checks)
        for n, (_, checks) in enumerate(converted)
    ]
    results = _switch(builder, name, index, branches, is_local)
    return lists.unflatten([pair[0] for pair in pairs], iter(results))


def _switch(
    builder: Builder, name: str, index: Node, branches: list[Graph], is_local: Callable[[Dim], bool]
) -> list[Node]:
    sizes = builder.sizes

    def merged(a: Dim, b: Dim) -> Dim:
        return a if a == b and not is_local(a) else sizes.fresh(name)

    count, (branches, varying) = len(branches[0].outputs), _with_equal_ranks(builder, branches)
    if_false, if_true = (x.outputs for x in branches)
    ops.check_alike([x.type for x in if_true], [x.type for x in if_false], "the branches give")
    shapes = tuple(tuple(map(merged, a.shape, b.shape)) for a, b in zip(if_true, if_false, strict=True))
    bodies, captured = builder.capture(*branches)
    results = _apply(builder, name, ops.Switch(bodies, shapes), [index, *captured])
    for (n, possible), rank in zip(varying.items(), results[count:], strict=True):
        builder.ranks[results[n]] = Ranks(sizes.as_dim(rank, name), possible)
    return results[:count]


def _with_equal_ranks(
    builder: Builder, branches: list[Graph]
) -> tuple[list[Graph], dict[int, frozenset[int]]]:
    """The branches with each result padded to its largest rank, and followed by the ranks that vary.

    Also gives, for each result whose rank varies, those that it may have.
    """
    ranks = [
        [builder.ranks.get(x, Ranks(x.rank, frozenset([x.rank]))) for x in body.outputs] for body in branches
    ]
    possible = [a.possible | b.possible for a, b in zip(*ranks, strict=True)]
    varying = {n: each for n, each in enumerate(possible) if len(each) > 1}
    padded = []
    for body, own in zip(branches, ranks, strict=True):
        tensors = [
            ops.reshape(x, (*[1] * (max(each) - x.rank), *x.shape))
            for x, each in zip(body.outputs, possible, strict=True)
        ]
        numbers = (ops.dim_value(own[n].actual, DType.INT64) for n in varying)
        padded.append(replace(body, outputs=(*tensors, *numbers)))
    return padded, varying


def by_rank(
    builder: Builder, name: str, x: Node, rest: Callable[[Node], Sequence[Value]], outer: Sequence[Node]
) -> list[Value]:
    """The results of `rest`, converted once for each rank that `x` may have, with `x` in that rank."""
    actual, possible = builder.ranks[x]

    def among(ranks: Sequence[int]) -> list[Value]:
        def at_first() -> list[Value]:
            shape = x.shape[x.rank - ranks[0] :]
            # Even at the largest rank this is a new node, which `builder.ranks` does not have.
            return list(rest(ops.Reshape(shape)(ops.fit(x, (*[1] * (x.rank - ranks[0]), *shape)))))

        if len(ranks) == 1:
            return at_first()
        condition = ops.Equal(*(ops.dim_value(n, DType.INT64) for n in (actual, ranks[0])))
        return branch(builder, name, condition, at_first, lambda: among(ranks[1:]), outer)

    return among(sorted(possible))


def loop(
    builder: Builder,
    name: str,
    step: Step,
    limit: Node | None,
    condition: Node,
    initial: Sequence[Node],
    outer: Sequence[Node],
) -> list[Node]:
    """Repeat `step` while the condition holds, at most `limit` times, starting from the state `initial`.

    `condition` decides whether the first iteration runs, and `outer` is as for `branch`. Returns the final
    state, followed by the stacked scan outputs and the appended vectors.
    """
    sizes, zero = builder.sizes, ops.constant(0, DType.INT64)
    before = len(sizes.order)
    step = builder.keys.in_loop(name, step)
    count, state, result, effects = _convert_body(builder, name, step, initial, outer)

    def flag(condition: Node, count: Node) -> Node:
        return ops.cast(condition if limit is None else condition & (count < limit), DType.INT64)

    # If the body finds a scan output's size, the loop carries that size too, so that it is known afterwards.
    inner = list(dict.fromkeys(d for x in result.rows for d in x.shape if sizes.depends_on_data(d, before)))
    running, *unused = (parameter(zero.type, name) for _ in range(len(inner) + 1))
    following = count + 1
    last_sizes = (ops.dim_value(dim, DType.INT64) for dim in inner)
    gathered = (*result.rows, *result.appended)
    outputs = (flag(result.condition, following), following, *last_sizes, *result.state, *gathered)
    body = Graph((running, count, *unused, *state), outputs, effects=tuple(effects))
    bodies, captured = builder.capture(body)
    op = ops.Loop(bodies, len(body.inputs), tuple(sizes.fresh(name) for _ in gathered))
    operands = [flag(condition, zero), zero, *[zero] * len(inner), *initial, *captured]
    _, iterations, *results = _apply(builder, name, op, operands)

    final, flat = results[len(inner) :][: len(state)], results[len(inner) + len(state) :]
    if not result.rows:
        return final + flat
    row_sizes = {dim: sizes.as_dim(x, name) for dim, x in zip(inner, results, strict=False)}
    most = limit and builder.fold_scalar(limit)
    is_counted = most is not None and _is_true(builder, condition) and _is_true(builder, result.condition)
    length = maximum(most or 0, 0) if is_counted else sizes.as_dim(iterations, name)
    stacked = [
        sizes.reshape(x, [length, *(row_sizes.get(dim, dim) for dim in row.shape)], Site(name))
        for x, row in zip(flat, result.rows, strict=False)
    ]
    return final + stacked + flat[len(stacked) :]


def _is_true(builder: Builder, x: Node) -> bool:
    """Whether it is true at any sizes. This adds no check, since a body's symbols mean nothing outside it."""
    return builder.can_fold(x) and builder.folder.value(x).item() == 1 and not builder.folder.assumed(x)


def _convert_body(
    builder: Builder, name: str, step: Step, initial: Sequence[Node], outer: Sequence[Node]
) -> tuple[Node, list[Node], Iteration, list[Node]]:
    """A loop body's counter, state inputs, results and effects.

    The state's shapes are found as a fixed point. Each dimension that the body changes gets a symbol, and
    the body is converted again, until it changes no other dimension.
    """
    shapes = [list(x.shape) for x in initial]
    varying: set[tuple[int, int]] = set()
    while True:
        count = parameter(ops.INDEX, name)
        state = [parameter(x.type.with_shape(s), name) for x, s in zip(initial, shapes, strict=True)]
        with builder.body(outer) as effects:
            result = step(count, state)
        builder.of_one_rank([*result.state, *result.rows])
        ops.check_alike([x.type for x in state], [x.type for x in result.state], "the body takes and gives")
        changed = {
            (n, axis)
            for n, x in enumerate(result.state)
            for axis in range(x.rank)
            if x.shape[axis] != shapes[n][axis]
        }
        if changed <= varying:
            return count, state, result, effects
        for n, axis in sorted(changed - varying):
            shapes[n][axis] = builder.sizes.fresh(name)
        varying |= changed


def _apply(builder: Builder, name: str, op: ops.Nested, operands: Sequence[Node]) -> list[Node]:
    """The op's results. If it may define a symbol in their shapes, it is also recorded as an effect."""
    node = op(*operands, name=name)
    results = ops.parts(node)
    if any(builder.sizes.depends_on_data(dim) for x in results for dim in x.shape):
        builder.sizes.effects.append(node)
    return results
