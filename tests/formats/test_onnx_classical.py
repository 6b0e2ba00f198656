"""The ops of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import farm
from farm.errors import FarmError
from farm.formats import read
from tests.formats.evaluation import assert_matches_onnx_runtime

INPUTS = {
    "x": np.float32([[0.5, -2, 1], [0, 0, 0], [-1, -3, -0.25], [2, 1, 0.5]]),
    "holes": np.float32([[np.nan, 1, 2], [3, np.nan, np.nan]]),
    "k": np.int64([[2, 0], [1, 2]]),
}
THREE = "coefficients=[0.01, 0.02, 0.03, -0.02, 0.01, 0.0, 0.03, -0.01, 0.02], intercepts=[0.2, 0.6, 0.0]"
ONE = "coefficients=[0.1, 0.2, 0.3], intercepts=[0.1]"
VECTORS = "n_supports=2, support_vectors=[1.0, 0.0, 2.0, -1.0, 0.5, 0.0], kernel_params=[0.5, 1.0, 3.0]"
TRANSFORMS = [f'post_transform="{x}"' for x in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")]
CASES = [
    "y = Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]>(x)",
    "y = Scaler<offset=[1.0], scale=[0.5]>(k)",
    *(f'y = Normalizer<norm="{norm}">(x)' for norm in ("MAX", "L1", "L2")),
    "y = Binarizer<threshold=0.5>(x)",
    "y = Imputer<imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=nan>(holes)",
    "y = Imputer<imputed_value_int64s=[7], replaced_value_int64=2>(k)",
    "y = ArrayFeatureExtractor(x, k)",
    "y = FeatureVectorizer<inputdimensions=[2, 4]>(x, x)",
    "y = OneHotEncoder<cats_int64s=[2, 1]>(k)",
    "y = OneHotEncoder<cats_int64s=[2, 1, 0], zeros=0>(k)",
    "y = LabelEncoder<keys_int64s=[2, 1], values_floats=[0.5, 1.5], default_float=9.0>(k)",
    "y = LabelEncoder<keys_floats=[nan, 3.0], values_int64s=[4, 5]>(holes)",
    *(f"y = LinearRegressor<{THREE}, targets=3, {x}>(x)" for x in TRANSFORMS),
    *(f"y = LinearRegressor<{ONE}, {x}>(x)" for x in TRANSFORMS),
    *(f"y, z = LinearClassifier<{THREE}, classlabels_ints=[5, 3, 9], {x}>(x)" for x in TRANSFORMS),
    *(f"y, z = LinearClassifier<{ONE}, classlabels_ints=[5, 3], {x}>(x)" for x in TRANSFORMS[:4]),
    *(
        f"y = SVMRegressor<coefficients=[0.1, 0.2, 0.3], rho=[0.1], kernel_params=[0.0, 0.0, 0.0], {x}>(x)"
        for x in TRANSFORMS
    ),
    *(
        f'y = SVMRegressor<{VECTORS}, coefficients=[1.0, -2.0], rho=[0.1], kernel_type="{kind}">(x)'
        for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    f'y = SVMRegressor<{VECTORS}, coefficients=[1.0, -2.0], rho=[0.1], kernel_type="RBF", one_class=1>(x)',
]


def model(node):
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 4]>
        g (float[n,3] x, float[m,3] holes, int64[2,2] k) => () {{
            {node.replace(" = ", " = ai.onnx.ml.")} }}""")
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.graph.node[0].output)
    return proto


@pytest.mark.parametrize("node", CASES)
def test_each_op_matches_onnx_runtime(node):
    assert_matches_onnx_runtime(read(model(node), {}), model(node), INPUTS, 1e-4)


def test_an_unknown_category_fails_the_run():
    with pytest.raises(FarmError, match="1 of its values are in no category"):
        farm.compile(model("y = OneHotEncoder<cats_int64s=[2, 1], zeros=0>(k)")).run(INPUTS)


@pytest.mark.parametrize(
    ("node", "hint"),
    [
        ("y = ZipMap<classlabels_int64s=[0, 1, 2]>(x)", '"zipmap": False'),
        ("y = TreeEnsembleRegressor(x)", "tree ensembles"),
        (f'y, z = LinearClassifier<{ONE}, classlabels_strings=["a", "b"]>(x)', "integer labels"),
    ],
)
def test_a_refusal_says_what_to_do(node, hint):
    with pytest.raises(FarmError) as caught:
        read(model(node), {})
    assert hint in caught.value.hint
