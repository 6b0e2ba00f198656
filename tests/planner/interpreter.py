"""Runs a plan with NumPy, over raw memory, so that a wrong buffer or slot size gives a wrong answer."""

import numpy as np

from farm import ops
from farm.ir import document
from farm.ir.dim_text import parse_dim
from farm.planner.link import link
from farm.runtime.plan import Space
from farm.workers.generate import generate


def linked(plan, scopes):
    """The linked plan, and its kernels by hash."""
    generated = {key: generate(scope) for key, scope in scopes.items()}
    hashes = {key: (document.digest(kernel), binding) for key, (kernel, binding) in generated.items()}
    return link(plan, hashes), {document.digest(kernel): kernel for kernel, _ in generated.values()}


def evaluate(kernel, inputs, outputs, dims):
    graph, order = document.decode(kernel)
    graph = graph.substitute(dict(zip(order, dims, strict=True)))
    for output, result in zip(outputs, ops.evaluate(graph, [x.copy() for x in inputs]), strict=True):
        output[...] = result


def interpret(plan, kernels, inputs, weights, dims, call=evaluate):
    """`call` runs each kernel of `plan.main`."""
    symbols = {f"s{n}": value for n, value in enumerate(dims)}

    def shape(texts):
        return tuple(parse_dim(text, symbols) for text in texts)

    def raw(array):
        return np.frombuffer(bytearray(array.tobytes()), np.uint8)

    def blank(tensor):
        return np.full(int(np.prod(shape(tensor.shape))) * tensor.dtype.size, 0xA5, np.uint8)

    def view(memory, buffer, dtype, sizes):
        return np.ndarray(sizes, dtype.numpy, memory[buffer.space][buffer.index])

    def run(routine, memory, call):
        memory[Space.ARENA] = [np.full(size, 0xA5, np.uint8) for size in shape(routine.arena)]
        for launch in routine.instructions:
            graph, order = document.decode(kernels[launch.kernel])
            assert graph.symbols == order
            values = dict(zip(order, shape(launch.dims), strict=True))
            assert all(s.low <= value <= s.bounds[1] for s, value in values.items())
            shared = {
                (o, i) for o, a in enumerate(launch.outputs) for i, b in enumerate(launch.inputs) if a == b
            }
            assert shared == set(graph.aliases)
            graph = graph.substitute(values)
            operands, results = (
                [view(memory, buffer, x.dtype, x.shape) for buffer, x in zip(buffers, nodes, strict=True)]
                for buffers, nodes in ((launch.inputs, graph.inputs), (launch.outputs, graph.outputs))
            )
            for output, over in shared:
                results[output] = operands[over]
            call(kernels[launch.kernel], operands, results, list(values.values()))
        return memory

    computed = {w.origin.index: blank(w.tensor) for w in plan.weights if w.origin.space is Space.OUTPUT}
    init = run(plan.init, {Space.WEIGHT: list(map(raw, weights)), Space.OUTPUT: computed}, evaluate)
    memory = {
        Space.INPUT: list(map(raw, inputs)),
        Space.WEIGHT: [init[w.origin.space][w.origin.index] for w in plan.weights],
        Space.OUTPUT: [blank(result.tensor) for result in plan.outputs],
    }
    run(plan.main, memory, call)
    return [view(memory, x.buffer, x.tensor.dtype, shape(x.tensor.shape)) for x in plan.outputs]
