"""Whole graphs, planned as a submission plans them, and run in the emulator."""

from functools import cache

import numpy as np

from farm import formats
from farm.compiler.gpu import Scheduled
from farm.compiler.gpu.description import describe_launch
from farm.planner.planning import plan_graph
from farm.runtime.targets import TARGETS
from tests.gpu.emulator import EmulatedKernel
from tests.planner.interpreter import interpret, linked
from tests.random_graphs import symbol_values

GPUS = [target for target in TARGETS.values() if target.is_gpu]
KINDS = (
    *("elementwise", "vectorised", "ordered", "thread reduction", "warp reduction", "block reduction"),
    *("column reduction", "fused rows", "transpose", "product", "tensor product"),
)


class Emulated:
    def __init__(self, graph, target=GPUS[-1], *, one_scope=True):
        self._graph = graph
        self._plan, self._documents = linked(*plan_graph(graph, graph.symbols, one_scope=one_scope))
        self.kernels = list(dict.fromkeys(self._documents[x.kernel] for x in self._plan.main.launches))
        self.built = cache(lambda kernel: EmulatedKernel(kernel, target))

    @property
    def kinds(self):
        launches = (launch for kernel in self.kernels for launch in Scheduled(kernel, GPUS[-1]).schedules)
        return {kind for launch in launches for kind, _ in describe_launch(launch)}

    def __call__(self, *arrays):
        """The outputs, given the graph's inputs and then its weights."""
        count = len(self._graph.inputs)
        sizes = symbol_values(self._graph, arrays) if self._graph.symbols else {}
        dims = [sizes[symbol] for symbol in self._graph.symbols]
        return interpret(self._plan, self._documents, arrays[:count], arrays[count:], dims, self._call)

    def _call(self, kernel, *arguments):
        self.built(kernel)(*arguments)


class EmulatedSource(Emulated):
    """A kernel or a model, with its inputs and outputs under the user's names."""

    def __init__(self, source, target=GPUS[-1], dims=None):
        self._source = formats.read(source, dims or {})
        super().__init__(self._source.graph, target, one_scope=self._source.one_scope)

    def run(self, inputs):
        source = self._source
        weights = map(source.weight, range(len(source.graph.weights)))
        results = self(*(inputs[x.name] for x in source.graph.inputs), *weights)
        return {
            name: result.view(np.complex64)[..., 0] if name in source.complex_names else result
            for name, result in zip(source.output_names, results, strict=True)
        }
