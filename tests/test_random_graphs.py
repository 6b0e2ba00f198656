"""Seeded random graphs, from the planner to the native runner, against the NumPy reference."""

import pytest

from farm.compiler import build
from farm.compiler.cpu.runner import build_runner
from farm.ir import document
from farm.planner.link import link
from farm.planner.planning import plan_graph
from farm.runtime.bundle import Bundle
from farm.runtime.code import Code
from farm.runtime.plan import Signature
from farm.runtime.program import Program
from farm.runtime.targets import runnable_targets
from farm.runtime.weights import initialise
from farm.workers.generate import generate
from farm.workers.verify.tolerance import compare
from tests.random_graphs import random_graph, static_primitives

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module", params=runnable_targets(), ids=lambda target: target.name)
def machine(request):
    return request.param, build_runner(request.param)


def run(graph, arrays, machine, **options):
    target, runner = machine
    plan, scopes = plan_graph(graph, graph.symbols, **options)
    kernels = {scope: generate(text) for scope, text in scopes.items()}
    plan = link(plan, {scope: (document.digest(text), binding) for scope, (text, binding) in kernels.items()})
    code = Code(runner, {document.digest(text): build(text, target) for text, _ in kernels.values()})
    weights = initialise(plan, arrays[len(graph.inputs) :].__getitem__, target, code)
    inputs = {f"x{n}": array.copy() for n, array in enumerate(arrays[: len(graph.inputs)])}
    names = [tuple(symbol.name for symbol in graph.symbols), tuple(inputs)]
    signature = Signature(*names, tuple(f"y{n}" for n in range(len(graph.outputs))))
    return list(
        Program(Bundle(signature, plan, weights, {target.name: code}), threads=2).run(inputs).values()
    )


@pytest.mark.parametrize("number", range(60))
def test_fused_and_unfused_graphs_give_the_reference_results(number, machine):
    seed = number + 60 * runnable_targets().index(machine[0])  # each target has graphs of its own
    graph, arrays = random_graph(seed, symbolic=seed % 3 == 0, weights=seed % 2 == 0, aliases=seed % 10 == 1)
    for options in ({"one_scope": True}, {"one_scope": False}, {"one_scope": False, "fuse": False}):
        results = run(graph, arrays, machine, **options)
        assert compare(static_primitives(graph, arrays), arrays, results) is None, options
