import json

import numpy as np
import onnx
import pytest

from farm import formats
from farm.client.conversion import convert, kernel_key
from farm.formats.akg.document import decode
from farm.workers.verify.tolerance import compare
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs, run
from tests.random_graphs import random_graph, static_primitives

either_format = pytest.mark.parametrize("to", ["akg", "tbe"])

LAYER = """(float[n, 6] x, int64[n] ids) => (float[n, 4] y, float[n, 6] same)
    <float[6, 4] w = {%s}, float[3, 4] table = {%s}, float low = {-inf}> {
    product = MatMul(x, w)
    rows = Gather(table, ids)
    sum = Add(product, rows)
    floor = Max(sum, low)
    y = Softmax(floor)
    same = Identity(x)
}""" % (", ".join(str(n / 9) for n in range(24)), ", ".join(map(str, range(12))))  # noqa: UP031


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text())


@either_format
def test_the_files_wired_by_the_manifest_compute_the_model(cli, tmp_path, to):
    onnx.save(proto := model(LAYER), "layer.onnx")
    assert cli("convert", "layer.onnx", "--to", to, "-o", "out").code == 0
    manifest, source = manifest_in(tmp_path / "out"), formats.read(proto, {})
    inputs = random_inputs(proto, n=5)
    assert_matches_onnx_runtime(source, proto, inputs)
    assert (manifest["version"], manifest["multi_graph"], manifest["inputs"]) == (1, True, ["x", "ids"])
    tensors = inputs | {name: source.weight(n) for n, name in enumerate(manifest["weights"])}
    for scope in manifest["scopes"]:
        piece = formats.read(tmp_path / "out" / scope["file"], {})
        tensors |= run(piece, {name: tensors[name] for name in scope["inputs"]})
    for name, expected in run(source, inputs).items():
        np.testing.assert_allclose(tensors[manifest["outputs"][name]], expected, rtol=1e-6)
    submitted = cli("submit", "out", "--json")
    assert submitted.code == 0
    assert all(scope["key"] in submitted.out for scope in manifest["scopes"])


@either_format
def test_a_scope_that_cannot_be_expressed_is_named(cli, tmp_path, to):
    text = """(float[n] x) => (float[n] y, int64[1] size) { y = Neg(x) size = Shape(x) }"""
    onnx.save(model(text), "m.onnx")
    result = cli("convert", "m.onnx", "--to", to, "-o", "out")
    good, bad = manifest_in(tmp_path / "out")["scopes"]
    assert (result.code, good["file"], bad["outputs"]) == (1, "m_0.json", ["size"])
    assert "DimValue" in bad["error"] and 'scope "m_1"' in result.err and bad["error"] in result.err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["m_0.json", "manifest.json"]


def test_the_input_is_never_overwritten(cli, tmp_path):
    onnx.save(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), "manifest.json", format="protobuf")
    before = (tmp_path / "manifest.json").read_bytes()
    assert cli("convert", "manifest.json", "--to", "akg", "-o", ".").code == 2
    assert (tmp_path / "manifest.json").read_bytes() == before


@pytest.mark.parametrize("name", ["tbe_fusion_common", "tbe_fusion_add_conv2d"])
def test_the_samples_are_written_back(cli, tmp_path, shared, name):
    sample = shared / "mindspore" / "tbe" / f"{name}.json"
    assert cli("convert", sample, "--to", "tbe", "-o", "out").code == 0

    def op_list(path):
        ignored = ("op_name", "pattern", "py_module_path")
        return [{k: x[k] for k in x if k not in ignored} for x in json.loads(path.read_text())["op_list"]]

    assert op_list(tmp_path / "out" / f"{name}_0.json") == op_list(sample)


@pytest.mark.parametrize("name", ["tbe_fusion_common", "tbe_fusion_add_conv2d"])
def test_the_samples_keep_their_keys_as_akg_and_back(cli, tmp_path, shared, name):
    sample = shared / "mindspore" / "tbe" / f"{name}.json"
    assert cli("convert", sample, "--to", "akg", "-o", "akg").code == 0
    there = tmp_path / "akg" / f"{name}_0.json"
    assert cli("convert", there, "--to", "tbe", "-o", "tbe").code == 0
    paths = sample, there, tmp_path / "tbe" / f"{name}_0_0.json"
    assert len({kernel_key(formats.read(path, {}).graph) for path in paths}) == 1


def assert_keeps_keys(source, given, to):
    manifest, files = convert(source, given, to, "scope")
    assert [piece.error for piece in manifest.scopes if piece.error] == []
    for piece in manifest.scopes:
        assert kernel_key(formats.read(json.loads(files[piece.file]), {}).graph) == piece.key
    return manifest


@either_format
@pytest.mark.parametrize(
    "dims", [{}, {"batch_size": 1, "sequence_length": (3, 100)}], ids=["open", "bounded"]
)
def test_all_of_minilm_is_expressible(minilm, to, dims):
    assert len(assert_keeps_keys(formats.read(minilm, dims), None, to).scopes) > 50


@either_format
def test_a_spread_of_the_corpus_keeps_its_keys(corpus, to):
    for kernel, record in corpus[::23]:
        if record["status"] == "values":
            source = formats.read(kernel, {})
            (piece,) = assert_keeps_keys(source, decode(kernel), to).scopes
            assert piece.key == kernel_key(source.graph)


@either_format
def test_the_files_of_random_graphs_give_the_reference_results(to):
    compared = 0
    for seed in range(110):
        graph, arrays = random_graph(seed, symbolic=seed % 3 == 0, aliases=seed % 4 == 1)
        names = [f"x{n}" for n in range(len(arrays))]
        graph = graph.replace_tensors({x: x.named(name) for x, name in zip(graph.inputs, names, strict=True)})
        outputs = tuple(f"y{n}" for n in range(len(graph.outputs)))
        manifest, files = convert(formats.Source(graph, outputs, None, False, frozenset()), None, to, "s")
        if len(files) == len(manifest.scopes):
            given = map(np.atleast_1d, arrays) if to == "akg" else arrays  # AKG's scalars have the shape [1]
            tensors = dict(zip(names, given, strict=True))
            for piece in manifest.scopes:
                tensors |= run(formats.read(json.loads(files[piece.file]), {}), tensors)
            results = [tensors[manifest.outputs[name]] for name in outputs]
            assert compare(static_primitives(graph, arrays), arrays, results) is None, seed
            compared += 1
    assert compared >= 20
