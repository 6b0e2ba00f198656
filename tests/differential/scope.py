"""An ONNX graph that is written one node at a time, while ONNX Runtime runs each node on several feeds.

A recipe may thus propose any node. One that ONNX Runtime refuses, or whose result is wild, is `Rejected`.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from farm.formats.onnx.nodes import reads

OPSET = 21
MAX_ELEMENTS, MAX_VALUE, MAX_RANK = 3000, 1000, 5
GRID = 64  # a float is exact if it is a multiple of 1/GRID, and came from exact ones by exact ops


class Rejected(Exception):
    pass


@dataclass(eq=False)
class Value:
    """A tensor or a list, in each feed. Only an `exact` one may decide a comparison or a rounding."""

    name: str
    feeds: dict
    dtype: np.dtype
    exact: bool = True

    @property
    def first(self):
        return next(iter(self.feeds.values()))

    @property
    def is_list(self):
        return isinstance(self.first, list)

    @property
    def rank(self):
        return self.first.ndim

    @property
    def shape(self):
        return self.first.shape

    def info(self, shape=None):
        make = helper.make_tensor_sequence_value_info if self.is_list else helper.make_tensor_value_info
        return make(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def model_of(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:
        raise Rejected from error


def _arrays(value):
    return value if isinstance(value, list) else [value]


class Scope:
    """The model's own graph, or a body inside it. `live` numbers the feeds that get here."""

    def __init__(self, rng, live, parent=None):
        self.rng, self.live, self.nodes = rng, list(live), []
        self.depth = parent.depth + 1 if parent else 0
        self.names = parent.names if parent else (f"t{n}" for n in count())
        self.known = parent.known if parent else {}
        self.weights = parent.weights if parent else []
        self.pool = list(parent.pool) if parent else []  # what recipes choose their operands from

    def choice(self, *options):
        if not options:
            raise Rejected
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        if high < low:
            raise Rejected
        return int(self.rng.integers(low, high + 1))

    def draw(self, shape, dtype=np.float32, most=8):
        """Small whole numbers, or quarters."""
        dtype = np.dtype(dtype)
        numbers = self.rng.integers(
            0 if dtype.kind in "ub" else -most, 2 if dtype.kind == "b" else most + 1, shape
        )
        return np.asarray(numbers / 4 if dtype.kind == "f" else numbers).astype(dtype)

    def pick(self, kinds="fiu", ranks=range(1, MAX_RANK + 1), exact=False, where=lambda x: True):
        """An operand. The latest are the likeliest, so that graphs grow deep."""
        fit = [x for x in self.pool if not x.is_list and x.dtype.kind in kinds and x.rank in ranks]
        fit = [x for x in fit if (x.exact or not exact) and where(x)]
        return self.choice(*fit, *fit[-3:] * 2, *fit[-1:] * 3)

    def declare(self, feeds, dtype, exact=True, name=None):
        value = Value(name or next(self.names), feeds, np.dtype(dtype), exact)
        self.known[value.name] = value
        return value

    def constant(self, data):
        array = np.asarray(data)
        array = (
            array.astype(np.float32) if isinstance(data, float | list) and array.dtype.kind == "f" else array
        )
        value = self.declare(dict.fromkeys(self.live, array), array.dtype)
        tensor = numpy_helper.from_array(array, value.name)
        if self.choice(True, False):
            self.weights.append(tensor)
        else:
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        return value

    def op(self, op, *operands, results=1, exact=None, dtypes=None, **attributes):
        """Add a node. An operand that is no `Value` becomes a constant. `exact` says if the results are."""
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [next(self.names) for _ in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in values], names, **attributes)
        used = [self.known[name] for name in dict.fromkeys(reads(node)) if name]
        found = self._run(node, used)
        exact = all(x.exact for x in used) if exact is None else exact
        declared = []
        for n, name in enumerate(names):
            feeds = {feed: outputs[n] for feed, outputs in found.items()}
            arrays = [x for value in feeds.values() for x in _arrays(value)]
            if not all(map(_is_tame, arrays)) or not (arrays or dtypes):
                raise Rejected
            dtype = arrays[0].dtype if arrays else dtypes[n]
            on_grid = all(x.dtype.kind != "f" or not (x * GRID % 1).any() for x in arrays)
            declared.append(self.declare(feeds, dtype, exact and on_grid, name))
        self.nodes.append(node)
        return declared[0] if results == 1 else declared

    def _run(self, node, used):
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        session, found = session_of(model_of([node], [x.info() for x in used], outputs)), {}
        for feed in self.live:
            try:
                found[feed] = session.run(None, {x.name: x.feeds[feed] for x in used})
            except Exception as error:
                # Now and then, a model is allowed to refuse the sizes of one of the other feeds.
                if self.depth or not found or self.between(0, 7):
                    raise Rejected from error
        self.live = list(found)
        return found

    @contextmanager
    def attempt(self):
        """Undo what was added, if anything is rejected."""
        nodes, weights, live = len(self.nodes), len(self.weights), self.live
        try:
            yield
        except Rejected:
            del self.nodes[nodes:], self.weights[weights:]
            self.live = live

    def graph(self, inputs, outputs):
        """This scope as a subgraph."""
        results = [self.op("Identity", x, dtypes=[x.dtype]) for x in outputs]
        return helper.make_graph(self.nodes, "body", inputs, [x.info() for x in results])


def _is_tame(x):
    is_small = x.size <= MAX_ELEMENTS and x.ndim <= MAX_RANK and max(x.shape, default=0) <= MAX_ELEMENTS
    return is_small and bool(((x >= -MAX_VALUE) & (x <= MAX_VALUE)).all())
