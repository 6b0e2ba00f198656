"""Random models with feeds and ONNX Runtime's results, and the comparison of ours with those."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

import farm
from farm.formats.onnx.nodes import needed_nodes, reads
from tests.differential.recipes import grow, use_list
from tests.differential.scope import Rejected, Scope, model_of, session_of

SHAPES = (["a", "b"], ["b", "c"], ["a", "b", 4], ["a", 3, "b", "c"], ["c", 4], ["b"], ["a", 4, "c"], [3, 4])


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: list  # with the expected outputs of each, or None if the model cannot take its sizes


def random_case(seed):
    rng = np.random.default_rng(seed)
    while True:
        with suppress(Rejected):
            return _case(Scope(rng, range(4)))


def _case(g):
    odd, small = (
        [{x: g.choice(*among) for x in "abc"} for _ in range(2)] for among in ((3, 5, 7), (1, 1, 2, 4))
    )
    sizes = [odd[0], small[0], odd[1], small[1] | {g.choice(*"abc"): g.choice(0, 0, 1)}]
    inputs = {}
    for n in range(g.between(1, 3)):
        shape, dtype = g.choice(*SHAPES), np.int64 if n and not g.between(0, 2) else np.float32
        # Axes of one size may have one name, other names or none. One with its own name may also be 1.
        naming = g.choice("{}", "{}", f"{{}}{n}", "")
        shapes = [[feed.get(dim, dim) for dim in shape] for feed in sizes]
        if naming != "{}" and isinstance(shape[axis := g.between(0, len(shape) - 1)], str):
            shapes[2][axis] = 1
        x = g.declare({feed: g.draw(shapes[feed], dtype) for feed in g.live}, dtype, name=f"x{n}")
        inputs[x] = [naming.format(dim) or None if isinstance(dim, str) else dim for dim in shape]
    g.pool += inputs
    inputs[g.declare({feed: np.array(g.between(0, 4)) for feed in g.live}, np.int64, name="k")] = []
    inputs[g.declare({feed: g.draw((), bool) for feed in g.live}, bool, name="flag")] = []

    made = grow(g, g.between(3, 8))
    for _ in range(4):
        with g.attempt():
            made.append(use_list(g) if any(x.is_list for x in made[-3:]) else made[-1])
    made = [x for x in dict.fromkeys(made) if not x.is_list]
    read = {name for node in g.nodes for name in reads(node)}
    outputs = [x for x in made if x.name not in read][-3:] or [g.choice(*made)]
    nodes = needed_nodes(g.nodes, [x.name for x in outputs])
    read = {name for node in nodes for name in reads(node)}
    inputs = {x: shape for x, shape in inputs.items() if x.name in read}
    weights = [x for x in g.weights if x.name in read]
    model = model_of(
        nodes, [x.info(shape) for x, shape in inputs.items()], [x.info() for x in outputs], weights
    )
    session, feeds = session_of(model), []
    for feed in range(len(sizes)):
        given = {x.name: x.feeds[feed] for x in inputs}
        try:
            feeds.append((given, session.run(None, given) if feed in g.live else None))
        except Exception as error:
            raise Rejected from error
    return Case(model, feeds)


def check(case, *, fixed=False):
    """Build and verify the model, at dynamic sizes or at those of its first feed, and run it."""
    sizes = {f"{name}.{n}": size for name, x in case.feeds[0][0].items() for n, size in enumerate(x.shape)}
    program = farm.compile(case.model, dims=sizes if fixed else None, verify=True, threads=1)
    for given, expected in case.feeds[: 1 if fixed else None]:
        if expected is None:
            with suppress(farm.FarmError):  # but it must not crash
                program.run(given)
            continue
        for (name, found), wanted in zip(program.run(given).items(), expected, strict=True):
            slack = 1e-4 * abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 0
            shapes = {name: x.shape for name, x in given.items()}
            np.testing.assert_allclose(found, wanted, 0, slack, err_msg=f"{name}, for {shapes}", strict=True)


def check_seed(seed):
    case = random_case(seed)
    check(case)
    if seed % 4 == 0:
        check(case, fixed=True)
