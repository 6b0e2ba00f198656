"""Small models with state, and ONNX Runtime stepping through them. Inputs "past*" pair with "present*"."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx

import farm
from tests.formats.evaluation import onnx_runtime

STATE = {"past*": "present*"}
WORDS, POSITIONS = 24, 600
_SHAPES = {
    "table": (WORDS, 32),
    "qkv": (32, 96),
    "bias": (96,),
    "cos": (POSITIONS, 8),
    "sin": (POSITIONS, 8),
    "w": (1, 16, 32),
    "r": (1, 16, 4),
}
_CONSTANTS = """int64[4] heads = {0, 0, 2, 16}, int64[3] merged = {0, 0, 32}, int64[1] a0 = {0},
    int64[1] a1 = {1}, int64[1] a2 = {2}, int64[2] a12 = {1, 2}, int64 i0 = {0}, int64 i1 = {1},
    int64[1] back = {-4}, int64[1] end = {1000000}, float lowest = {-3.4028235e38}, float quarter = {0.25}"""


@dataclass(frozen=True)
class Stateful:
    """A model that embeds its input `ids` as `x`. Its other inputs are named as `feed` knows them."""

    inputs: str
    body: str
    dims: dict = field(default_factory=dict)
    opset: int = 24

    @property
    def model(self):
        pasts = (word.strip(",") for word in self.inputs.split() if word.startswith("past"))
        outputs = "".join(f", float {name.replace('past', 'present')}" for name in pasts)
        model = onnx.parser.parse_model(
            f"""<ir_version: 11, opset_import: ["" : {self.opset}, "com.microsoft" : 1]>
            g (int64[b, s] ids, {self.inputs}) => (float y{outputs}) <{_CONSTANTS}>
            {{ [embed] x = Gather(table, ids) {self.body} }}"""
        )
        for output in model.graph.output:
            output.ClearField("type")
        rng, used = np.random.default_rng(0), {name for node in model.graph.node for name in node.input}
        for name, shape in _SHAPES.items():
            values = rng.normal(0, 1 if name == "table" else 0.25, shape).astype(np.float32)
            if name in used:
                model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return model

    def compile(self, **options):
        return farm.compile(self.model, **{"dims": self.dims, "state": STATE} | options)

    def renamed(self, old, new):
        assert old in self.inputs
        return replace(self, inputs=self.inputs.replace(old, new))


class Oracle:
    """ONNX Runtime, fed with its own outputs. `snapshot` is its length and its state."""

    def __init__(self, case, batch=1):
        model = case.model
        self._runtime, self._batch, self._rng = onnx_runtime(model), batch, np.random.default_rng(1)
        self._names, sizes = [x.name for x in model.graph.input], {"b": batch, "size": 16}
        pasts = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input if x.name.startswith("past")}
        shapes = {name: [x.dim_value or sizes.get(x.dim_param, 0) for x in pasts[name]] for name in pasts}
        self.snapshot = 0, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def feed(self, count):
        """The inputs of a step of so many random tokens."""
        length, batch = self.snapshot[0], self._batch
        known = {
            "ids": self._rng.integers(0, WORDS, (batch, count)),
            "mask": np.ones((batch, length + count), np.int64),
            "starts": np.full(batch, length),
            "places": np.arange(length, length + count),
            "total": np.array(length + count, np.int32),
            "is_later": np.array(length > 0),
        }
        return {name: known[name] for name in self._names if name in known}

    def run(self, feed):
        length, state = self.snapshot
        y, *following = self._runtime.run(None, feed | state)
        self.snapshot = length + feed["ids"].shape[1], dict(zip(state, following, strict=True))
        return y

    def check(self, session, *counts, tolerance=1e-5):
        for count in counts:
            feed = self.feed(count)
            found = session.run(feed)
            assert list(found) == ["y"]
            np.testing.assert_allclose(found["y"], self.run(feed), rtol=0, atol=tolerance, strict=True)


_QKV = """all = MatMul(x, qkv) q3, k3, v3 = Split<axis = 2, num_outputs = 3>(all)
    q4 = Reshape(q3, heads) k4 = Reshape(k3, heads) v4 = Reshape(v3, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q4) k = Transpose<perm = [0, 2, 1, 3]>(k4)
    v = Transpose<perm = [0, 2, 1, 3]>(v4)"""
_HEAD = "head = Transpose(table) scaled = Mul(h, quarter) y = MatMul(scaled, head)"
_MERGE = f"o4 = Transpose<perm = [0, 2, 1, 3]>(o) h = Reshape(o4, merged) {_HEAD}"
_KEYS = "keys = Transpose<perm = [0, 1, 3, 2]>(all_k)"


def _attend(appending, masked=True):
    """Causal attention as exporters write it. `appending` makes the transposed `keys`, and the `values`."""
    return f"""{_QKV} {appending}
        n = Shape<start = 1, end = 2>(ids) t = Shape<start = 3>(keys) count = Squeeze(n) length = Squeeze(t)
        before = Sub(length, count) columns = Range(i0, length, i1) own = Range(before, length, i1)
        rows = Unsqueeze(own, a1) causal = LessOrEqual(columns, rows)
        {"flags = Greater(mask, i0) valid = Unsqueeze(flags, a12)" * masked}
        seen = {"And(causal, valid)" if masked else "Identity(causal)"}
        dots = MatMul(q, keys) z = Where(seen, dots, lowest) p = Softmax(z) o = MatMul(p, values) {_MERGE}"""


_PASTS = "float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v"
_FIXED = _PASTS.replace(" p,", " 40,")
_APPEND = "present_k = Concat<axis = 2>(past_k, k) present_v = Concat<axis = -2>(past_v, v)"
_READ = f"all_k = Identity(present_k) {_KEYS} values = Identity(present_v)"
_COUNT = "sums = ReduceSum(mask, a1) lasts = Sub(sums, i1) seqlens = Cast<to = 6>(lasts)"
_TOTAL = "width = Shape(mask) wide = Gather(width, i1) total = Cast<to = 6>(wide)"
_GROUPED = f"""all = MatMul(x, qkv) [attend] wider, present_k, present_v = com.microsoft.GroupQueryAttention
    <num_heads = 4, kv_num_heads = 1, do_rotary = 1>(all, "", "", past_k, past_v, seqlens, total, cos, sin)
    left, right = Split<axis = 2, num_outputs = 2>(wider) h = Add(left, right) {_HEAD}"""

CONCAT = Stateful(f"int64[b, t] mask, {_PASTS}", _attend(f"{_APPEND} {_READ}"))
GROUPED = Stateful(f"int64[b, t] mask, {_PASTS.replace('2,', '1,')}", f"{_COUNT} {_TOTAL} {_GROUPED}")
STATIC = Stateful(
    f"int64[b] starts, {_FIXED}",
    f"""{_QKV} [write] present_k = TensorScatter(past_k, k, starts)
    present_v = TensorScatter(past_v, v, starts)
    n = Shape<start = 1>(ids) lengths = Add(starts, n)
    o = Attention<is_causal = 1>(q, present_k, present_v, "", "", "", lengths) {_MERGE}""",
)
LSTM = Stateful(
    "float[1, b, 4] past_h, float[1, b, 4] past_c",
    """steps = Transpose<perm = [1, 0, 2]>(x)
    y, present_h, present_c = LSTM<hidden_size = 4>(steps, w, r, "", "", past_h, past_c)""",
)
_SUM = "total_x = ReduceSum(present, a1) y = Add(x, total_x)"
# The cheapest cache to compile: each output is a token's embedding plus the mean of those so far.
MEANS = Stateful(
    "int64[b, t] mask, float[b, p, 32] past",
    """present = Concat<axis = 1>(past, x) floats = Cast<to = 1>(mask) weights = Unsqueeze(floats, a2)
    kept = Mul(present, weights) mean = ReduceMean(kept, a1) y = Add(x, mean)""",
)
WINDOW = Stateful(
    "float[b, p, 32] past", f"all = Concat<axis = 1>(past, x) present = Slice(all, back, end, a1) {_SUM}"
)

# Those whose caches grow in place.
GROWING = {
    "concat": CONCAT,
    "means": MEANS,
    "mask first": replace(CONCAT, inputs=f"{_PASTS}, int64[b, t] mask"),
    "total as a formula": CONCAT.renamed("[b, t]", '[b, "p + s"]'),
    "total as optimum names it": CONCAT.renamed("[b, t]", '[b, "p + 1"]'),
    "past as a formula": CONCAT.renamed(" p,", ' "t - s",'),
    "unnamed": CONCAT.renamed(" p,", " ?,").renamed("[b, t]", "[?, ?]"),
    "a name for each": CONCAT.renamed("p, 16] past_v", "other, 16] past_v"),
    "no mask": Stateful(_PASTS, _attend(f"{_APPEND} {_READ}", masked=False)),
    "transposed keys": Stateful(
        "int64[b, t] mask, float[b, 2, 16, p] past_k, float[b, 2, p, 16] past_v",
        _attend(
            """kt = Transpose<perm = [0, 1, 3, 2]>(k) present_k = Concat<axis = 3>(past_k, kt)
            present_v = Concat<axis = 2>(past_v, v) keys = Identity(present_k) values = Identity(present_v)"""
        ),
    ),
    "transposed and back": replace(
        CONCAT,
        body=_attend(
            """old = Transpose<perm = [0, 1, 3, 2]>(past_k) kt = Transpose<perm = [0, 1, 3, 2]>(k)
            keys = Concat<axis = 3>(old, kt) present_k = Transpose<perm = [0, 1, 3, 2]>(keys)
            present_v = Concat<axis = 2>(past_v, v) values = Identity(present_v)"""
        ),
    ),
    "time first": Stateful(
        "float[p, b, 32] past",
        """steps = Transpose<perm = [1, 0, 2]>(x) present = Concat<axis = 0>(past, steps)
        y = ReduceMean(present, a0)""",
    ),
    "stacked": Stateful(
        "int64[b, t] mask, float[2, b, 2, p, 16] past",
        _attend(
            f"""old_k = Gather(past, i0) old_v = Gather(past, i1) all_k = Concat<axis = 2>(old_k, k) {_KEYS}
            values = Concat<axis = 2>(old_v, v) k5 = Unsqueeze(all_k, a0) v5 = Unsqueeze(values, a0)
            present = Concat<axis = 0>(k5, v5)"""
        ),
    ),
    "microsoft": Stateful(
        "int64[b, t] mask, float[2, b, 2, p, 16] past",
        """narrow = Cast<to = 6>(mask)
        y, present = com.microsoft.Attention
            <num_heads = 2, unidirectional = 1>(x, qkv, bias, narrow, past)""",
    ),
    "standard": Stateful(
        _PASTS,
        f'{_QKV} o, present_k, present_v = Attention<is_causal = 1>(q, k, v, "", past_k, past_v) {_MERGE}',
    ),
    "grouped": GROUPED,
    "grouped with a head's size to give": replace(GROUPED.renamed("16]", "size]"), dims={"size": 16}),
    "grouped with a total as data": Stateful(f"int32 total, {GROUPED.inputs}", f"{_COUNT} {_GROUPED}"),
}
# Those whose caches have a fixed size, and are written in place.
FIXED = {
    "tensor scatter": STATIC,
    "grouped with a fixed past": GROUPED.renamed(" p,", " 40,"),
    "scatter nd": Stateful(
        "int64[s] places, float[40, b, 32] past",
        """steps = Transpose<perm = [1, 0, 2]>(x) at = Unsqueeze(places, a1)
        present = ScatterND(past, at, steps) y = ReduceSum(present, a0)""",
    ),
}
# Those whose state is written anew.
REPLACED = {
    "lstm": LSTM,
    "window": WINDOW,
    "full window": WINDOW.renamed(" p,", " 4,"),
    "prepended": Stateful("float[b, p, 32] past", "present = Concat<axis = 1>(x, past) y = Neg(present)"),
    "unchanged": Stateful("float[b, 1, 32] past", "present = Identity(past) y = Add(x, past)"),
    "branches": Stateful(
        "bool is_later, float[b, p, 32] past",
        """present = If(is_later) <
            then_branch = t () => (float[?, ?, 32] one) { one = Concat<axis = 1>(past, x) },
            else_branch = e () => (float[?, ?, 32] other) { other = Identity(x) }>
        mean = ReduceMean(present, a1) y = Add(x, mean)""",
    ),
}
# A cache that grows, beside state that is replaced.
MIXED = Stateful(
    f"{MEANS.inputs}, float[b, 1, 32] past_sum",
    f"{MEANS.body.replace(' y =', ' near =')} present_sum = Add(past_sum, mean) y = Add(near, past_sum)",
)
