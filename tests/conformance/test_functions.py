import numpy as np
import onnx
import pytest

import farm
from farm import FarmError
from farm.formats import read
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs


def with_functions(graph, *functions):
    imports = 'opset_import: ["" : 18, "my" : 1, "never.used" : 3]'
    bodies = "".join(f'<domain: "my", {imports}> {text}\n' for text in functions)
    return onnx.parser.parse_model(f"<ir_version: 10, {imports}> graph {graph}\n{bodies}")


def refusal(proto):
    with pytest.raises(FarmError) as caught:
        read(proto, {})
    return caught.value


def test_local_functions_take_attributes_defaults_and_optional_operands():
    proto = with_functions(
        """(float[n] x) => (float[n] y, float[n] z) {
            top = Constant<value_float=1.0>()  y = my.Outer<slope=0.25>(x, top)  z = my.Outer(x) }""",
        "Outer<slope: float = 0.5>(a, top) => (y) { x = my.Inner<k: float = @slope>(a) y = Clip(x, , top) }",
        "Inner<k, unset>(a) => (y) { b = LeakyRelu<alpha: float = @k>(a) y = Elu<alpha: float = @unset>(b) }",
    )
    x = np.linspace(-3, 3, 13, dtype=np.float32)
    results = farm.compile(proto).run({"x": x})
    np.testing.assert_allclose(results["y"], np.minimum(np.where(x < 0, np.expm1(x / 4), x), 1), atol=1e-6)
    np.testing.assert_allclose(results["z"], np.where(x < 0, np.expm1(x / 2), x), atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "(float[b,4,s,8] q, float[b,2,t,8] k, float[b,2,t,8] v) => (float[] y) { y = Attention(q, k, v) }",
        """(float[b,s,16] q) => (float[] y) {
            y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(q, q, q) }""",
        "(float[b,2,s,8] x, float[b,s,4] c, float[b,s,4] d) => (float[] y) { y = RotaryEmbedding(x, c, d) }",
        "(float[b,s,8] x, float[8] scale) => (float[] y) { y = RMSNormalization(x, scale) }",
        "(float[b,s] x) => (float[] y) { h = HardSwish(x) m = Mish(h) y = Elu(m) }",
    ],
)
def test_standard_bodies_work_with_dynamic_dimensions(text):
    proto = model(text, opset=23)
    source = read(proto, {})
    for sizes in ({"b": 1, "s": 1, "t": 4}, {"b": 3, "s": 5, "t": 2}):
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, **sizes))


def test_everything_unsupported_is_in_one_message():
    error = refusal(
        with_functions(
            """(float[2] x, bool c, string[2] words, seq(float[2]) list) => (float[2] y) {
                parts = StringSplit(x)  other = elsewhere.Op(x)  called = my.F(x)
                y = If(c) <
                    then_branch = g () => (float[2] t) { t = ImageDecoder(x) },
                    else_branch = h () => (float[2] e) { e = SequenceAt(list, x) } > }""",
            "F(a) => (b) { b = RegexFullMatch(a) }",
            "NeverCalled(a) => (b) { b = Nonsense(a) }",
        )
    )
    named = {detail.partition(":")[0] for detail in error.details} - {"If"}
    expected = "StringSplit elsewhere.Op RegexFullMatch ImageDecoder string sequence"
    assert named == set(expected.split())
    assert all(name in error.message for name in named)


def test_functions_that_never_end_or_multiply_are_refused():
    graph = "(float[2] x) => (float[2] y) { y = my.F0(x) }"
    assert "call themselves" in refusal(with_functions(graph, "F0(a) => (b) { b = my.F0(a) }")).message
    doubling = [f"F{n}(a) => (c) {{ b = my.F{n + 1}(a) c = my.F{n + 1}(b) }}" for n in range(40)]
    assert "the limit is" in refusal(with_functions(graph, *doubling, "F40(a) => (b) { b = Neg(a) }")).message


def test_a_fault_inside_a_standard_body_names_the_users_node():
    error = refusal(model("(float[2,8] x, float[3] s) => (float[] y) { y = RMSNormalization(x, s) }", 23))
    assert (error.place, error.details) == (
        'node "y" (RMSNormalization)',
        ['"x" float32[2, 8]', '"s" float32[3]'],
    )


def test_an_attribute_that_a_standard_body_rejects_is_refused():
    proto = model("(uint8[8] x) => (uint8[] y) { y = Pack<bits=9>(x) }", opset=29)
    assert "between 1 and 8" in refusal(proto).message
