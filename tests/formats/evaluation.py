"""Running what a reader gives with the NumPy reference, and a model with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from farm import ops
from farm.ir.dims import as_multiple
from farm.workers.expanders import expand


def model(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> graph {text}')


def run(source, inputs):
    graph = source.graph
    graph.verify()
    arrays = [inputs[x.name] for x in graph.inputs]
    sizes = {
        found[0]: size // found[1]
        for x, array in zip(graph.inputs, arrays, strict=True)
        for dim, size in zip(x.shape, array.shape, strict=True)
        if (found := as_multiple(dim))
    }
    assert all(symbol.bounds[0] <= size <= symbol.bounds[1] for symbol, size in sizes.items())
    fixed = expand(graph.substitute(sizes))
    assert [x.shape for x in fixed.inputs] == [array.shape for array in arrays]
    results = ops.evaluate(fixed, arrays + [source.weight(n) for n in range(len(graph.weights))])
    for node, result in zip(fixed.outputs, results, strict=True):
        assert node.dtype.numpy == result.dtype
        # Only a size that depends on data is still symbolic.
        assert all(a == b or not isinstance(a, int) for a, b in zip(node.shape, result.shape, strict=True))
    return dict(zip(source.output_names, results, strict=True))


def random_inputs(proto, **sizes):
    rng = np.random.default_rng(0)
    inputs = {}
    for x in proto.graph.input:
        tensor = x.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = rng.normal(0, 2, shape) if dtype.kind == "f" else rng.integers(-2, 3, shape)
        inputs[x.name] = np.asarray(values).astype(dtype)
    return inputs


def onnx_runtime(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    data = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return onnxruntime.InferenceSession(data, options)


def run_onnx_runtime(proto, inputs):
    session = onnx_runtime(proto)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_matches_onnx_runtime(source, proto, inputs, tolerance=1e-5):
    results, expected = run(source, inputs), run_onnx_runtime(proto, inputs)
    assert list(results) == list(expected)
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], rtol=tolerance, atol=tolerance, strict=True)
