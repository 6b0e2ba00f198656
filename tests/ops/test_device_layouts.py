import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm import ops
from farm.compiler.loops.pipeline import make_stages
from farm.errors import FarmError
from farm.ir import DType, Graph, Op, Pattern, Symbol
from farm.planner.split import split
from farm.runtime.targets import runnable_targets
from farm.workers.expanders import expand
from tests.compiler.kernels import HOST, compiled, each_target, tensor
from tests.random_graphs import random_graph

HALF = DType.FLOAT16
RNN = {"input_size": 13, "hidden_size": 30}


@pytest.mark.parametrize(
    ("format", "options", "logical", "device"),
    [
        ("NC1HWC0", {}, [2, 32, 224, 224], [2, 2, 224, 224, 16]),
        ("NC1HWC0", {}, [2, 16, 64], [1, 1, 16, 64, 16]),
        ("NC1HWC0", {}, [96, 128], [1, 6, 128, 1, 16]),
        ("NC1HWC0", {}, [128], [1, 8, 1, 1, 16]),
        ("FRACTAL_ZN_RNN", RNN, [43, 120], [3, 8, 16, 16]),
        ("FRACTAL_ZN_RNN", RNN, [-1, -1], [-1, -1, 16, 16]),
        ("ND_RNN_BIAS", RNN, [120], [128]),
        ("ND_RNN_BIAS", RNN, [-1], [-1]),
        ("NC1HWC0", {"dtype": DType.INT8}, [2, 33, 5, 7], [2, 2, 5, 7, 32]),
        ("NHWC", {}, [2, 3, 5, 7], [2, 5, 7, 3]),
        ("NHWC", {}, [3, 5], [1, 5, 1, 3]),
        ("HWCN", {}, [2, 3, 5, 7], [5, 7, 3, 2]),
        ("NC1HWC0_C04", {}, [2, 6, 5, 7], [2, 2, 5, 7, 4]),
        ("FRACTAL_Z", {}, [40, 20, 3, 3], [18, 3, 16, 16]),
        ("FRACTAL_Z", {"groups": 16}, [32, 2, 3, 3], [18, 1, 16, 16]),
        ("FRACTAL_Z_C04", {}, [20, 3, 7, 7], [13, 2, 16, 16]),
        ("C1HWNCoC0", {}, [1, 20, 3, 3], [2, 3, 3, 1, 16, 16]),
        ("FRACTAL_NZ", {}, [3, 20, 50], [3, 4, 2, 16, 16]),
        ("FRACTAL_NZ", {"dtype": DType.INT8}, [20, 50], [2, 2, 16, 32]),
        ("FRACTAL_NZ", {}, [1024], [1024]),
        ("FRACTAL_NZ", {}, [20], [2, 1, 16, 16]),
        ("NDC1HWC0", {}, [2, 20, 3, 5, 7], [2, 3, 2, 5, 7, 16]),
        ("FRACTAL_Z_3D", {}, [40, 20, 2, 3, 3], [36, 3, 16, 16]),
        ("FRACTAL_ZN_LSTM", {}, [128, 96], [6, 8, 16, 16]),
        ("NCHW", {}, [3, 5], [3, 5]),
        ("NC1HWC0", {}, [], [1, 1, 1, 1, 16]),
        ("NC1HWC0", {"reshape_type": "NC"}, [96, 128], [96, 8, 1, 1, 16]),
        ("NC1HWC0", {}, [-1, 20, -1, 7], [-1, 2, -1, 7, 16]),
        ("NCDHW", {}, [3, 5], [1, 3, 5, 1, 1]),
        ("ChannelLast", {}, [2, 3, 5], [2, 5, 3]),
        ("FRACTAL_NZ", {}, [1], [1]),
        ("FRACTAL_ZN_RNN", RNN, [2, 13, 30], [2, 1, 2, 16, 16]),
        ("FRACTAL_ZN_RNN", RNN, [30, 30], [2, 2, 16, 16]),
        ("FRACTAL_ZN_RNN", {"input_size": 3, "hidden_size": 5}, [8, 5], [2, 1, 16, 16]),
    ],
)
def test_shapes(format, options, logical, device):
    shape = [Symbol(f"d{axis}") if size == -1 else size for axis, size in enumerate(logical)]
    found = ops.device_shape(shape, format=format, **{"dtype": HALF, **options})
    assert [dim if isinstance(dim, int) else -1 for dim in found] == device


def ranges(*dims):
    return [dim if isinstance(dim, tuple) else (dim, dim) for dim in dims]


@pytest.mark.parametrize(
    ("format", "logical", "device"),
    [
        ("NC1HWC0", (96, 128), (1, 6, 128, 1, 16)),
        ("NC1HWC0", ((1, 8), (3, 40), 7, 7), ((1, 8), (1, 3), 7, 7, 16)),
        ("FRACTAL_NZ", ((1, -1), 64), (4, (1, -1), 16, 16)),
        ("FRACTAL_Z", ((16, 48), (1, -1), 3, 3), ((9, -1), (1, 3), 16, 16)),
        ("FRACTAL_Z", (32, 16, (1, -1), (1, -1)), ((1, -1), 2, 16, 16)),
        ("FRACTAL_Z_3D", ((1, 40), 20, 2, 3, 3), (36, (1, 3), 16, 16)),
        # MindSpore gets each of these wrong, as it does the three above.
        ("FRACTAL_ZN_LSTM", (128, (96, 200)), ((6, 13), 8, 16, 16)),
        ("FRACTAL_NZ", ((17, 40),), ((2, 3), 1, 16, 16)),
        ("NDHWC", (2, (1, 9), 3, 5, 7), (2, 3, 5, 7, (1, 9))),
        ("NC1HWC0_C04", (2, (1, 9), 5, 7), (2, (1, 3), 5, 7, 4)),
    ],
)
def test_ranges(format, logical, device):
    assert ops.device_range(ranges(*logical), HALF, format) == ranges(*device)


def test_the_range_of_a_dimension_holds_all_its_sizes():
    n = Symbol("n", 1, 10)
    assert [ops.dim_range(dim) for dim in (3, 12 - n, 5 - n, n * Symbol("m", 2))] == ranges(
        3, (2, 11), (0, 4), (2, -1)
    )


def grouped(shape, c, groups, n, i, h, w):
    filters, channels, height, width = shape
    m = filters // groups
    e = min(groups, math.lcm(math.lcm(channels, c) // channels, math.lcm(m, 16) // m))
    j, blocks = n // m, math.ceil(e * channels / c)
    a, b = j % e * channels + i, j % e * m + n % m
    return ((j // e * blocks + a // c) * height + h) * width + w, b // 16, b % 16, a % c


def place(format, shape, c, index, groups=1):
    """Where an element goes, by index arithmetic alone."""
    n, i, *space = index
    flat, area = np.ravel_multi_index(space, shape[2:]), math.prod(shape[2:])
    if groups > 1:
        return grouped(shape, c, groups, *index)
    match format:
        case "DefaultFormat" | "ND" | "NCHW" | "NCDHW":
            return index
        case "NHWC" | "NDHWC" | "ChannelLast":
            return n, *space, i
        case "HWCN":
            return *space, i, n
        case "NC1HWC0":
            return n, i // c, *space, i % c
        case "NC1HWC0_C04":
            return n, i // 4, *space, i % 4
        case "NDC1HWC0":
            return n, space[0], i // c, *space[1:], i % c
        case "C1HWNCoC0":
            return i // c, *space, n, i % c, i % c
        case "FRACTAL_NZ":
            return n, i, space[1] // c, space[0] // 16, space[0] % 16, space[1] % c
        case "FRACTAL_Z" | "FracZ":
            return i // c * area + flat, n // 16, n % 16, i % c
        case "FRACTAL_Z_C04":
            return (4 * flat + i) // 16, n // 16, n % 16, (4 * flat + i) % 16
        case "FRACTAL_Z_3D":
            d, h, w = space
            plane = d * math.ceil(shape[1] / c) + i // c
            return (plane * shape[3] + h) * shape[4] + w, n // 16, n % 16, i % c


def laid_out(array, format, shape, **options):
    expected = np.zeros(shape, array.dtype)
    for index in np.ndindex(array.shape):
        expected[place(format, array.shape, 32 if array.itemsize == 1 else 16, index, **options)] = array[
            index
        ]
    return expected


def data(shape, dtype):
    """Never zero, so that it differs from padding."""
    return np.random.default_rng(0).integers(1, 128, shape).astype(dtype)


def both_ways(shape, dtype, format, **options):
    x = tensor(*shape, dtype=dtype)
    packed = ops.to_device(x, format, **options)
    y = tensor(*packed.shape, dtype=dtype)
    return Graph((x, y), (packed, ops.from_device(y, format, shape, **options)))


def check_mapping(run, graph, array, format, **options):
    shape = ops.device_shape(array.shape, graph.inputs[0].dtype, format, **options)
    expected = laid_out(array, format, shape, **options)
    # What the padding holds must not matter on the way back.
    packed, back = run(array, np.where(expected, expected, array.dtype.type(99)))
    np.testing.assert_array_equal(packed, expected, strict=True)
    np.testing.assert_array_equal(back, array, strict=True)


SHAPES = {
    **dict.fromkeys(("DefaultFormat", "ND", "NCHW", "NHWC", "HWCN", "ChannelLast"), (2, 3, 5, 7)),
    **dict.fromkeys(("NC1HWC0", "NC1HWC0_C04", "C1HWNCoC0", "FRACTAL_Z", "FracZ"), (18, 35, 2, 3)),
    **dict.fromkeys(("NCDHW", "NDHWC", "NDC1HWC0", "FRACTAL_Z_3D"), (18, 35, 2, 2, 3)),
    "FRACTAL_NZ": (2, 3, 18, 35),
    "FRACTAL_Z_C04": (18, 3, 3, 5),
}
each_layout = pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        *((format, shape, {}) for format, shape in SHAPES.items()),
        ("FRACTAL_Z", (32, 2, 3, 3), {"groups": 16}),
        ("FRACTAL_Z", (40, 12, 2, 3), {"groups": 5}),
    ],
    ids=str,
)


def test_every_layout_is_tested():
    assert set(ops.DEVICE_FORMATS) - set(SHAPES) == {"FRACTAL_ZN_LSTM", "FRACTAL_ZN_RNN", "ND_RNN_BIAS"}


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_elements_go_to_their_places_and_back(format, shape, options, dtype):
    graph, array = both_ways(shape, dtype, format, **options), data(shape, dtype)
    check_mapping(lambda *arrays: ops.evaluate(graph, arrays), graph, array, format, **options)
    check_mapping(compiled(graph, runnable_targets()[0]), graph, array, format, **options)


@given(st.integers(2, 20), st.integers(1, 9), st.integers(1, 20), st.sampled_from(["float32", "uint8"]))
def test_any_groups(groups, filters, channels, dtype):
    shape = (groups * filters, channels, 1, 2)
    graph = both_ways(shape, dtype, "FRACTAL_Z", groups=groups)
    check_mapping(lambda *xs: ops.evaluate(graph, xs), graph, data(shape, dtype), "FRACTAL_Z", groups=groups)


@each_target
@pytest.mark.parametrize("format", ["NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "C1HWNCoC0"])
def test_one_build_lays_out_every_size(format, target):
    graph = both_ways([Symbol(name, 1) for name in "nchw"], "float32", format)
    run = compiled(graph, target)
    for shape in [(1, 1, 1, 1), (17, 16, 1, 2), (2, 3, 17, 33), (2, 33, 3, 2)]:
        check_mapping(run, graph, data(shape, "float32"), format)


@pytest.mark.parametrize("format", sorted(SHAPES))
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 20), (3, 0)])
def test_low_ranks_round_trip(format, shape):
    x, array = tensor(*shape), data(shape, "float32")
    graph = Graph((x,), (ops.from_device(ops.to_device(x, format), format, shape),))
    np.testing.assert_array_equal(ops.evaluate(graph, [array])[0], array, strict=True)


@each_layout
@pytest.mark.parametrize("inward", [True, False])
def test_a_layout_fuses_with_its_neighbours(format, shape, options, inward):
    x = tensor(*(shape if inward else ops.device_shape(shape, HALF, format, **options)))
    moved = (
        ops.to_device(x * 2, format, **options)
        if inward
        else ops.from_device(x * 2, format, shape, **options)
    )
    graph = Graph((x,), (moved + 1,))
    assert len(split(graph)) == 1
    # Groups take more reshapes than the compiler puts in one index, so their kernel has a temporary.
    assert len(make_stages(expand(graph), HOST)) <= 1 + ("groups" in options)


@pytest.mark.parametrize(
    ("format", "device", "logical"),
    [
        ("NHWC", (2, 5, 7, 3), (2, 3, 5, 7)),
        ("FRACTAL_NZ", (3, 4, 2, 16, 16), (3, 32, 64)),
        ("FRACTAL_NZ", (1,), (1,)),
        ("FRACTAL_NZ", (48,), (48,)),
        ("ND", (2, 3), (2, 3)),
        ("NC1HWC0", (2, 2, 5, 7, 16), (2, 2, 5, 7, 16)),
    ],
)
def test_fake_logical_shapes(format, device, logical):
    assert ops.fake_logical_shape(device, format) == logical


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ops.device_shape([2], HALF, "NZ"), "unknown layout 'NZ'"),
        (lambda: ops.device_range([(1, 2)], HALF, "NZ"), "unknown layout 'NZ'"),
        (lambda: ops.fake_logical_shape([2], "NZ"), "unknown layout 'NZ'"),
        (lambda: ops.fake_logical_shape([2, 3], "NHWC"), r"no tensor has the shape \[2, 3\] as NHWC"),
        (lambda: ops.fake_logical_shape([20], "FRACTAL_NZ"), "no tensor has the shape"),
        (lambda: ops.device_range([(3, 2)], HALF, "ND"), r"\[3, 2\] of axis 0 holds no size"),
        (lambda: ops.device_shape([1] * 5, HALF, "NC1HWC0"), "as NC1HWC0: it holds the axes NCHW"),
        (lambda: ops.device_shape([2, 3], HALF, "NHWC", reshape_type="CN"), '"CN" does not name 2 of NCHW'),
        (lambda: ops.device_shape([2, 5, 1, 1], HALF, "FRACTAL_Z_C04"), "at most 4 channels"),
        (lambda: ops.device_shape([5, 2, 1, 1], HALF, "FRACTAL_Z", groups=2), "2 groups need"),
        (lambda: ops.device_shape([4, 2, 1, 1], HALF, "FRACTAL_Z", groups=0), "0 groups need"),
        (lambda: ops.device_shape([14, 30], HALF, "FRACTAL_ZN_RNN", **RNN), "the rows must be"),
        (lambda: ops.device_shape([31], HALF, "ND_RNN_BIAS", **RNN), "multiple of the hidden size"),
        (lambda: ops.device_shape([128, 8], HALF, "FRACTAL_ZN_LSTM"), "it holds a matrix"),
        (lambda: ops.to_device(tensor(128, 96), "FRACTAL_ZN_LSTM"), "only the shape"),
        (
            lambda: ops.from_device(tensor(1, 1, 16, 16), "FRACTAL_NZ", (17, 16)),
            r"is float32\[1, 2, 16, 16\]",
        ),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(FarmError, match=message):
        attempt()


def test_a_node_is_dynamic_if_it_or_an_operand_has_a_symbol():
    n = Symbol("n")
    assert ops.ReduceSum((0,), False)(tensor(n, 2)).is_dynamic
    assert ops.broadcast(tensor(2), (n, 2)).is_dynamic
    assert not ops.Exp(ops.ReduceSum((0,), False)(tensor(n, 2))).is_dynamic


def test_every_op_that_shapes_a_tensor_takes_dynamic_sizes():
    graphs = (expand(random_graph(seed, symbolic=True)[0]) for seed in range(300))
    dynamic = {type(node.op) for graph in graphs for node in graph.nodes if node.is_dynamic}
    blind_to_shapes = (Pattern.LEAF, Pattern.ELEMENTWISE)
    primitives = [op for op in Op.registry.values() if hasattr(op, "reference")]
    assert {op for op in primitives if op.pattern not in blind_to_shapes} <= dynamic
