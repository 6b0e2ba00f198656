"""Whole models: dimensions, weights, files, and what is refused."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from farm.errors import FarmError
from farm.formats import read
from farm.ir import Symbol
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs, run

SUM = "(float[batch,?,4] a, float[?,?,4] b) => (float[] y) { y = Add(a, b) }"
POSITIONS = """(float[seq] x) => (float[] y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}>
    { s = Shape(x) cut = Slice(table, zero, s) y = Add(x, cut) }"""


def input_shapes(text, dims):
    return [x.shape for x in read(model(text), dims).graph.inputs]


def refusal(input, dims=None):
    with pytest.raises(FarmError) as caught:
        read(input, dims or {})
    return caught.value


def dense(seed=0):
    proto = model("""(float[n,6] x) => (float[] y) <int64[2] shape = {-1, 2}, float scale = {0.5}> {
        [project] h = MatMul(x, w)  b = Constant<value=float[4] {1, 2, 3, 4}>()  a = Add(h, b)
        s = Mul(a, scale)  y = Reshape(s, shape) }""")
    rng = np.random.default_rng(seed)
    for name in ("unused", "w"):
        proto.graph.initializer.append(numpy_helper.from_array(rng.random((6, 4), np.float32), name))
    return proto


def save_external(folder):
    folder.mkdir()
    onnx.save(dense(), folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "dims", [{}, {"batch_size": 2, "sequence_length": 37}, {"batch_size": (1, 4), "input_ids.1": (1, 512)}]
)
def test_minilm_matches_onnx_runtime(minilm, dims):
    ids = np.random.default_rng(0).integers(0, 30000, (2, 37))
    mask = (np.arange(37) < [[37], [20]]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    assert_matches_onnx_runtime(read(minilm, dims), minilm, inputs, 1e-4)


def test_dimensions_are_fixed_ranged_or_left_open():
    source = read(
        model("(float[a,b,c,?,4] x) => (float[] y) { y = Neg(x) }"), {"a": 2, "x.1": (1, 9), "z": 1}
    )
    assert source.graph.inputs[0].shape == (2, Symbol("b", 1, 9), Symbol("c"), Symbol("x.3"), 4)
    assert source.dim_names == {"a", "b", "c", "x.0", "x.1", "x.2", "x.3", "x.4"}


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        ({}, (Symbol("batch"), Symbol("a.1"), 4)),
        ({"b.0": 3, "b.1": (1, 8), "a.2": 4}, (3, Symbol("b.1", 1, 8), 4)),
        ({"a.1": (1, 8), "b.1": (1, 8)}, (Symbol("batch"), Symbol("a.1", 1, 8), 4)),
    ],
)
def test_dimensions_that_must_agree_are_unified(dims, shape):
    assert input_shapes(SUM.replace("Add(", "Concat<axis=2>("), dims) == [shape, shape]


def test_a_dimension_can_be_learnt_as_a_sum():
    text = """(float[past] a, float[new] b, float[all] c) => (float[] y)
        { j = Concat<axis=0>(a, b) y = MatMul(j, c) }"""
    assert input_shapes(text, {})[2] == (Symbol("past") + Symbol("new"),)


def test_a_sliced_table_narrows_the_range():
    assert input_shapes(POSITIONS, {}) == [(Symbol("seq", 0, 4),)]
    assert input_shapes(POSITIONS, {"seq": (2, 3)}) == [(Symbol("seq", 2, 3),)]
    assert input_shapes(POSITIONS, {"seq": (1, 9)}) == [(Symbol("seq", 1, 4),)]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"a.2": 5}, 'a.2=5 was asked for, but axis 2 of "a" is always 4'),
        ({"batch": 2, "a.0": (1, 3)}, "batch=2 contradicts a.0=1:3"),
        ({"batch": -1}, "neither a size nor a range"),
        ({"batch": (4, 2)}, "neither a size nor a range"),
        ({"a.1": 2, "b.1": 3}, "do not broadcast, 2 and 3"),
        ({"a.1": (2, 4), "b.1": (6, 9)}, "do not broadcast"),
        ({"batch": 2**60}, "too large to address"),
    ],
)
def test_impossible_dimensions_are_refused(dims, message):
    assert message in refusal(model(SUM), dims).message


def test_only_scalars_and_shapes_are_structure():
    first, second = read(dense(0), {}), read(dense(1), {})
    assert [x.name for x in first.graph.weights] == ["w", "b"]
    assert "project" in [node.name for node in first.graph.nodes]
    assert str(first.graph) == str(second.graph)
    assert_matches_onnx_runtime(second, dense(1), random_inputs(dense(), n=3))


def test_an_initialiser_listed_as_an_input_is_a_weight():
    proto = dense()
    proto.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (6, 4)))
    assert [x.name for x in read(proto, {}).graph.inputs] == ["x"]


def test_node_order_does_not_matter():
    shuffled = dense()
    shuffled.graph.node.reverse()
    assert str(read(shuffled, {}).graph) == str(read(dense(), {}).graph)


def test_deep_chains_need_no_recursion():
    steps = " ".join(f"s{n + 1} = Neg(s{n})" for n in reversed(range(3000)))
    proto = model(f"(float[n] x) => (float[] y) {{ y = Expand(x, s3000) {steps} s0 = Shape(x) }}")
    assert read(proto, {"n": 3}).graph.outputs[0].shape == (3,)


@pytest.mark.parametrize(
    ("first", "step", "last"),
    [
        ("Identity(x)", "Slice({0}, one, far)", "Identity(s500)"),
        ("Identity(x)", "Slice({0}, one, back)", "Identity(s500)"),
        ("Shape(x)", "Mul({0}, {0})", "Split(x, s500)"),
    ],
)
def test_formulas_stay_small_through_long_chains(first, step, last):
    steps = " ".join(f"s{n + 1} = {step.format(f's{n}')}" for n in range(500))
    constants = "int64[1] one = {1}, int64[1] back = {-1}, int64[1] far = {2147483647}"
    proto = model(f"(float[n] x) => (float[] y) <{constants}> {{ s0 = {first} {steps} y = {last} }}")
    assert max(len(str(x.type)) for x in read(proto, {}).graph.nodes) < 200


def test_weights_come_from_the_file_or_from_beside_it(tmp_path):
    onnx.save(dense(), tmp_path / "no-suffix")
    save_external(tmp_path / "blobs")
    (tmp_path / "links").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "links" / name).symlink_to(tmp_path / "blobs" / name)
    for path in ("no-suffix", "blobs/model.onnx", "links/model.onnx"):
        assert_matches_onnx_runtime(read(tmp_path / path, {}), dense(), random_inputs(dense(), n=3))


def test_external_data_must_be_whole_and_in_the_folder(tmp_path):
    path = save_external(tmp_path / "model")
    data, moved = path.with_name("data"), tmp_path / "data"
    proto = onnx.load(path, load_external_data=False)
    assert "pass the model's path" in refusal(proto).hint
    data.rename(moved)
    assert '"data" is missing' in refusal(path).message
    data.write_bytes(moved.read_bytes()[:-4])
    assert "92 bytes of data" in refusal(path).message
    for location in ("../data", str(moved)):
        proto.graph.initializer[-1].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        assert "outside the model's folder" in refusal(path).message


@pytest.mark.parametrize("model_store", ["blobs/3f", "models--a/blobs"])
def test_links_into_a_hub_cache_are_followed(tmp_path, model_store):
    saved, snapshot = save_external(tmp_path / "saved").parent, tmp_path / "hub/models--a/snapshots/b"
    snapshot.mkdir(parents=True)
    for name, store in (("model.onnx", model_store), ("data", "blobs/a0")):
        (tmp_path / "hub" / store).mkdir(parents=True)
        (snapshot / name).symlink_to((saved / name).rename(tmp_path / "hub" / store / f"{name}.blob"))
    assert_matches_onnx_runtime(read(snapshot / "model.onnx", {}), dense(), random_inputs(dense(), n=3))
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to((tmp_path / "hub/blobs/a0/data.blob").rename(saved / "data"))
    assert "outside the model's folder" in refusal(snapshot / "model.onnx").message


@pytest.mark.parametrize("size", [0, 3])
def test_an_external_length_of_zero_means_the_whole_tensor(tmp_path, size):
    proto, values = model("() => (float[] y) { y = Neg(w) }"), np.arange(size, dtype=np.float32)
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[size], data_location=1)
    for key, value in (("location", "data"), ("length", "0")):
        weight.external_data.add(key=key, value=value)
    (tmp_path / "data").write_bytes(values.tobytes())
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    np.testing.assert_array_equal(run(read(tmp_path / "model.onnx", {}), {})["y"], -values, strict=True)


@pytest.mark.parametrize("data", [{"raw_data": b"\xc0\xbf"}, {"int32_data": [0xBFC0]}])
def test_a_bfloat16_scalar_is_a_number(data):
    proto = model("() => (float[] y) { y = Cast<to=1>(w) }")
    proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.BFLOAT16, **data)
    assert run(read(proto, {}), {})["y"] == -1.5


def test_every_unknown_op_is_listed_at_once():
    error = refusal(model("(float[2] x) => (float[] y) { [p] a = Foo(x) [q] b = my.Add(a) y = Foo(b) }"))
    assert (error.message, error.details) == (
        "unsupported ops: Foo, my.Add",
        ['Foo: "p", "y"', 'my.Add: "q"'],
    )


def test_an_error_uses_the_models_own_names(tmp_path):
    path = tmp_path / "bad.onnx"
    onnx.save(model("(float[n,3] q, float[4,n] k) => (float[] y) { [scores] y = MatMul(q, k) }"), path)
    assert str(refusal(path)).splitlines() == [
        f'{path}: node "scores" (MatMul): the inner dimensions differ, 3 and 4',
        '  "q" float32[n, 3]',
        '  "k" float32[4, n]',
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Add(x, ghost)", '"ghost" is never defined'),
        ("a = Neg(x)", '"y" is never defined'),
        ("y = Neg(x) y = Abs(x)", '"y" is defined twice'),
        ("y = Add(x)", "is 1, and must be 2"),
        ("y = Where(x, , x)", "operand 1 is left out"),
        ("a, y = Neg(x)", "names 2 outputs"),
        ("y = Add(x, i)", "types differ"),
        ("y = Reshape(x, i)", "must have a fixed length"),
        ("s = Constant<value_ints=[4, -1]>() y = Reshape(x, s)", "cannot reshape to [4, -1]"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range"),
        ("y = Softmax<axis=1.0>(x)", '"axis" must be INT'),
        ("y = Gemm(x, i)", "needs matrices"),
        ("y = Concat(x, x)", '"axis" is missing'),
        ("y = Cast<to=8>(x)", "unsupported type: string"),
        ("k = Constant<value_int=2>() y = Gather(x, k)", "index 2 is out of range"),
    ],
)
def test_bad_graphs_are_refused(body, message):
    assert message in refusal(model(f"(float[2,3] x, int64[n] i) => (float[] y) {{ {body} }}")).message


def test_every_truncation_is_refused(tmp_path):
    data, path = dense().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        assert refusal(path).source == str(path)


def test_a_damaged_file_gives_a_valid_graph_or_a_farm_error(tmp_path):
    rng, path, valid = random.Random(0), tmp_path / "damaged.onnx", 0
    for _ in range(1500):
        data = bytearray(rng.choice([dense(), model(POSITIONS)]).SerializeToString())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 255, rng.randrange(256)])
        path.write_bytes(data)
        with contextlib.suppress(FarmError):
            source = read(path, {})
            source.graph.verify()
            for n, weight in enumerate(source.graph.weights):
                assert source.weight(n).shape == weight.shape
            valid += 1
    assert 0 < valid < 1500


def test_outputs_may_be_inputs_or_constants():
    proto = model("(float[2] x) => (float[2] x, float[2] c) <float[2] c = {1, 2}> { unused = Neg(x) }")
    results = run(read(proto, {}), {"x": np.float32([5, 6])})
    assert {name: x.tolist() for name, x in results.items()} == {"x": [5, 6], "c": [1, 2]}
