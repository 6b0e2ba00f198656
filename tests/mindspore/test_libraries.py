import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from farm import formats
from farm.client.connection import connect
from farm.client.mindspore import kernels, linker
from farm.errors import FarmError
from farm.workers.expanders import expand
from farm.workers.verify.samples import sample_inputs
from farm.workers.verify.tolerance import compare
from tests.mindspore.imitation import Library, kernel, op, tensor

rng = np.random.default_rng(0)


@pytest.fixture
def load(tmp_path):
    def load(document, **options):
        [built] = kernels.build(farm, [json.dumps(document)])
        if isinstance(built, FarmError):
            raise built
        linker.install(built, tmp_path)
        return Library(tmp_path, document, **options)

    with connect() as farm:
        yield load


def unary(name, *shape, dtype="float32"):
    x, y = (tensor(each, *shape, dtype=dtype) for each in "xy")
    return kernel(name, [x], [op(name, y, x)], [y])


def test_arguments_are_in_mindspores_order(load):
    unused, a, b, weight, difference, product = (tensor(name, 5, 7) for name in "uabwdp")
    fake = tensor("fake", 1)
    ops = [op("Sub", difference, b, a), op("Mul", product, weight, a), op("Assign", fake, weight, difference)]
    library = load(kernel("mixed", [unused, a, weight, b], ops, [product, fake, difference]))
    u, x, w, y = rng.standard_normal((4, 5, 7), np.float32)
    for result, expected in zip(library(u, x, w, y), [u, x, y - x, y, w * x, [np.nan], y - x], strict=True):
        np.testing.assert_array_equal(result, expected)
    assert library.launches == 0


@pytest.mark.parametrize("threads", [1, 2, 67])
def test_any_number_of_threads_shares_the_work(load, threads):
    library, x = (
        load(unary("Neg", 1001, 1003), threads=threads),
        rng.standard_normal((1001, 1003), np.float32),
    )
    np.testing.assert_array_equal(library(x)[1], -x)
    assert library.launches == 1


@pytest.mark.parametrize(("name", "function"), [("Exp", np.exp), ("Log", np.log), ("Sin", np.sin)])
def test_the_maths_library_is_reached(load, name, function):
    x = rng.uniform(0.1, 3, 50)
    np.testing.assert_allclose(load(unary(name, 50, dtype="float64"))(x)[1], function(x), rtol=1e-14)


@pytest.mark.parametrize("shape", [(9, 33), (40, 30_000)], ids=["stack", "heap"])
def test_calls_at_the_same_time_have_their_own_scratch(load, shape):
    x, centred, y = (tensor(name, *shape) for name in "xcy")
    top, total = tensor("top", 1, shape[1]), tensor("total", shape[0], 1)
    ops = [
        op("ReduceMax", top, x, axis=[0], keep_dims=True),
        op("Sub", centred, x, top),
        op("ReduceSum", total, centred, axis=[1], keep_dims=True),
        op("Add", y, centred, total),
    ]
    library = load(kernel("centre", [x], ops, [y]))
    inputs = [rng.integers(0, 99, shape).astype(np.float32) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for given, result in pool.map(library, inputs):
            expected = given - given.max(0)
            np.testing.assert_array_equal(result, expected + expected.sum(1, keepdims=True))


def test_an_index_out_of_range_stops_the_process(load, tmp_path):
    table, index, row = tensor("table", 3), tensor("index", 1, dtype="int32"), tensor("row", 1)
    document = kernel("pick", [table, index], [op("Gather", row, table, index, check_indices=True)], [row])
    assert load(document)(np.float32([5, 6, 7]), np.int32([2]))[2] == 7
    script = (
        "from tests.mindspore.imitation import Library, np\n"
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"Library({str(tmp_path)!r}, {document!r})(np.float32([5, 6, 7]), np.int32([3]))"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGABRT, b"error: pick: an index is out of range\n")


def test_an_output_that_is_listed_twice_is_refused(load):
    document = unary("Neg", 4)
    document["output_desc"] *= 2
    with pytest.raises(FarmError, match=r'Neg: .*"y"'):
        load(document)


def test_dynamic_shapes_are_refused(load):
    with pytest.raises(FarmError, match=r"Neg: .*shapes"):
        load(unary("Neg", -1, 4))


def test_a_missing_linker_is_named(load, monkeypatch):
    monkeypatch.setenv("PATH", "")
    linker._template.cache_clear()
    with pytest.raises(FarmError, match=r"cannot run cc.*\n.*install gcc"):
        load(unary("Neg", 4))


def test_every_kernel_that_mindspore_wrote(shared, tmp_path):
    texts = [path.read_text() for path in sorted((shared / "mindspore/fresh").iterdir())]
    with connect() as farm:
        built = kernels.build(farm, texts)
    assert len(built) == 57
    for document, each in zip(map(json.loads, texts), built, strict=True):
        linker.install(each, tmp_path)
        source = formats.read(document, {})
        graph = expand(source.graph)
        inputs = sample_inputs(graph)
        tensors = [x for group in document["input_desc"] or () for x in group] + document["output_desc"]
        after = dict(
            zip((x["tensor_name"] for x in tensors), Library(tmp_path, document)(*inputs), strict=True)
        )
        assert compare(graph, inputs, [after[name] for name in source.output_names]) is None, each.name
