"""Integer products are exact on every route, for full-range data at odd sizes."""

import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from farm import ops
from farm.ir import DType, Graph, Symbol, document
from farm.ir.dims import substitute
from tests.compiler.integer_routes import ROUTES, on_route
from tests.gpu.emulator import EmulatedKernel
from tests.gpu.graphs import GPUS
from tests.planner.graphs import planned, tensor
from tests.planner.interpreter import interpret, linked

INT8, UINT8, INT32, FLOAT32 = DType.INT8, DType.UINT8, DType.INT32, DType.FLOAT32
SIGNS = list(itertools.product((INT8, UINT8), repeat=2))
ROWS = Symbol("rows", 0, 64)


@pytest.fixture(params=[*ROUTES, GPUS[0]], ids=lambda target: target.name)
def run(request):
    target = request.param
    call = (
        (lambda kernel, *rest: EmulatedKernel(kernel, target)(*rest)) if target.is_gpu else on_route(target)
    )

    def run(graph, arrays, *dims):
        count = len(graph.inputs)
        return interpret(*linked(*planned(graph)), arrays[:count], arrays[count:], dims, call)[0]

    run.rng = random.Random(target.name)  # each route has sizes of its own
    return run


def full_range(nodes, seed=0, rows=0):
    """Half of the integers are at an end of their range, where a saturating instruction goes wrong."""
    rng = np.random.default_rng(seed)

    def draw(node):
        shape = [substitute(dim, {ROWS: rows}) for dim in node.shape]
        if node.dtype.is_float:
            return rng.uniform(0.5, 1.5, shape).astype(node.dtype.numpy)
        low, high = ops.integer_range(node.dtype)
        spread = rng.integers(low, high, shape, endpoint=True)
        return np.where(rng.random(shape) < 0.5, spread, rng.choice([low, high], shape)).astype(
            node.dtype.numpy
        )

    return list(map(draw, nodes))


def centred(x, zero):
    return ops.Dequantize(INT32)(x, zero)


def minus(x, zero):
    return x.astype(np.int64) - zero


@pytest.mark.parametrize("case", range(8))
def test_a_matmul(run, case):
    (left, right), rng = SIGNS[case % 4], run.rng
    m, k, n = rng.choice((1, 7, 19, 37)), rng.choice((1, 5, 32, 67, 130)), rng.choice((1, 3, 16, 41, 80))
    rows, batch = ROWS if case % 3 == 0 else m, (2,) * (case == 5)
    a, a_zero = tensor(*batch, rows, k, dtype=left), tensor(*[rows, 1] * (case % 2), dtype=left)
    b, b_zero = tensor(*batch, k, n, dtype=right), tensor(*[n] * (case > 1), dtype=right)
    nodes, count = (a, a_zero, b, b_zero), 2 if case % 4 != 1 else 4
    graph = Graph(nodes[:count], (ops.MatMul()(centred(a, a_zero), centred(b, b_zero)),), nodes[count:])
    assert any(
        node.op == ops.MatMul(INT32)
        for scope in planned(graph)[1].values()
        for node in document.decode(scope)[0].nodes
    )
    x, x_zero, y, y_zero = arrays = full_range(nodes, case, m)
    np.testing.assert_array_equal(
        run(graph, arrays, *[m] * (rows is ROWS)), minus(x, x_zero) @ minus(y, y_zero)
    )


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_a_product_of_raw_bytes_of_any_sign(run, left, right):
    nodes = tensor(18, 39, dtype=left), tensor(39, 21, dtype=right)
    a, b = arrays = full_range(nodes)
    np.testing.assert_array_equal(run(Graph(nodes, (ops.MatMul(INT32)(*nodes),)), arrays), minus(a, 0) @ b)


def test_a_matrix_that_is_decoded_a_few_panels_at_a_time(run):
    nodes = a, b = tensor(17, 260, dtype=UINT8), tensor(260, 272, dtype=INT8)
    product = ops.MatMul()(centred(a, ops.like(3, a)), centred(b, ops.like(0, b)))
    x, y = arrays = full_range(nodes)
    np.testing.assert_array_equal(run(Graph((a,), (product,), (b,)), arrays), minus(x, 3) @ y)


@pytest.mark.parametrize(
    ("channels", "groups", "each"), [(3, 1, 19), (8, 1, 33), (6, 2, 5), (8, 2, 8), (21, 21, 1), (5, 5, 2)]
)
def test_a_convolution(run, channels, groups, each):
    rng, count = run.rng, groups * each
    (left, right), size, stride = rng.choice(SIGNS), rng.choice((1, 3, 3)), rng.choice((1, 2))
    nodes = x, x_zero, w, w_zero = (
        *(tensor(*shape, dtype=left) for shape in ((2, 7, 9, channels), ())),
        *(
            tensor(*shape, dtype=right)
            for shape in ((count, size, size, channels // groups), (count, 1, 1, 1))
        ),
    )
    y = ops.convolve(centred(x, x_zero), centred(w, w_zero), [ops.Window(size, stride, 1, 1, 2)] * 2, groups)
    image, image_zero, filters, filter_zero = arrays = full_range(nodes)
    padded = np.pad(minus(image, image_zero), [(0, 0), (1, 2), (1, 2), (0, 0)])
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    windows = windows.reshape(*windows.shape[:3], groups, -1, size, size)
    weights = minus(filters, filter_zero).reshape(groups, each, size, size, -1)
    expected = np.einsum("bhwgcyx,geyxc->bhwge", windows, weights).reshape(y.shape)
    np.testing.assert_array_equal(run(Graph((x,), (y,), nodes[1:]), arrays), expected)


@pytest.mark.parametrize(
    ("height", "width", "channels", "count"), [(7, 8, 36, 32), (6, 6, 1824, 32), (6, 9, 32, 128)]
)
def test_a_convolution_that_may_take_winograds_method(run, height, width, channels, count):
    nodes = x, w = (
        tensor(1, height + 2, width + 2, channels, dtype=INT8),
        tensor(count, 3, 3, channels, dtype=UINT8),
    )
    y = ops.convolve(*(centred(node, ops.like(0, node)) for node in nodes), [ops.Window(3)] * 2)
    image, filters = arrays = full_range(nodes)
    image[0, :3, :3], filters[0] = -128, 255  # the largest sum
    windows = sliding_window_view(image.astype(np.float64), (3, 3), (1, 2))
    expected = np.einsum("bhwcyx,eyxc->bhwe", windows, filters, optimize=True)
    np.testing.assert_array_equal(run(Graph((x,), (y,), (w,)), arrays), expected)


def fields(packed, bits):
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).reshape(
        len(packed), -1
    )


@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 32), (4, 128), (8, 32)])
def test_weights_in_blocks(run, bits, block, int8_activations):
    m, n, k = run.rng.choice((1, 7, 19)), run.rng.choice((5, 48)), run.rng.choice((2 * block, 2 * block + 24))
    count = -(-k // block)
    nodes = a, packed, zero, scale = (
        tensor(m, k),
        tensor(n, count * block * bits // 8, dtype=UINT8),
        tensor(n, count, dtype=UINT8),
        tensor(n, count),
    )
    weights = ops.Dequantize(FLOAT32, (1, block))(
        ops.crop(ops.Fields(1, bits, UINT8)(packed), (n, k)), zero, scale
    )
    product = ops.MatMul()(
        ops.round_in_blocks(a, block) if int8_activations else a, ops.swap_last_axes(weights)
    )
    x, stored, zeros, scales = arrays = full_range(nodes)
    zeros >>= 8 - bits
    x -= 1
    x[0, :block] = np.sign(x[0, :block])  # a block of the largest activations
    decoded = (minus(fields(stored, bits), zeros.repeat(block, 1)) * scales.repeat(block, 1))[:, :k]
    if int8_activations:
        largest = (
            np.abs(np.pad(x, [(0, 0), (0, -k % block)]))
            .reshape(m, count, block)
            .max(-1)
            .repeat(block, 1)[:, :k]
        )
        x = np.rint(x * (127 / largest)) * (largest / 127)
    graph = Graph((a,), (product,), nodes[1:])
    plan, scopes = planned(graph)
    names = {
        node.op.name
        for launch in plan.main.launches
        for node in document.decode(scopes[launch.kernel])[0].nodes
    }
    assert ("BlockMatMul" in names) == int8_activations and "Fields" in names
    expected = x.astype(np.float64) @ decoded.T
    np.testing.assert_allclose(
        run(graph, arrays), expected, atol=2e-6 * (np.abs(x) @ np.abs(decoded.T)).max()
    )


@pytest.mark.parametrize("dtype", [INT8, UINT8, DType.INT16, DType.UINT16])
def test_quantising_rounds_to_even_and_saturates(run, dtype):
    steps = np.array([np.nan, np.inf, -np.inf, 1e30, -7e4, *np.arange(-300, 300) / 2], np.float32)
    nodes = tensor(len(steps)), tensor(dtype=dtype)
    zero, limits = np.array(7, dtype.numpy), np.iinfo(dtype.numpy)
    expected = np.clip(np.where(np.isnan(steps), -np.inf, np.rint(steps)) + 7, limits.min, limits.max)
    np.testing.assert_array_equal(run(Graph(nodes, (ops.Quantize()(*nodes),)), [steps, zero]), expected)
