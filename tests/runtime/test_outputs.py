"""Choosing outputs when compiling, and giving the arrays to write them into."""

import numpy as np
import pytest

import farm
from farm.errors import UsageError
from tests.formats.akg_documents import kernel, op, tensor
from tests.runtime.test_profile import model
from tests.stateful import MEANS, Oracle

X, W = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(9, dtype=np.float32).reshape(3, 3)
MODEL = model(
    """g (float[n, 3] x, float[n, 3] other, float[m] sized)
        => (float[n, 3] negated, float[n, 3] product, float[n, 3] odd, float[m] zeros, int64[2, ?] places,
            float[n, 3] same) {
        negated = Neg(x)
        product = MatMul(other, w)
        odd = Unheard(other)
        shape = Shape(sized)
        zeros = ConstantOfShape(shape)
        places = NonZero(x)
        same = Identity(x)
    }""",
    w=W,
)
ASSIGN = kernel(
    op("Mul", [tensor("x"), tensor("x")], tensor("square")),
    op("Assign", [tensor("x"), tensor("square")], tensor("fake"), fake_output=True),
    outputs=[tensor("fake")],
)


def test_what_the_outputs_do_not_need_is_not_refused_built_or_asked_for(tmp_path):
    with pytest.raises(farm.FarmError, match="Unheard"):
        farm.compile(MODEL)
    farm.compile(MODEL, outputs=["negated"]).save(tmp_path / "a.farm")
    program = farm.load(tmp_path / "a.farm")
    assert (list(program.inputs), list(program.outputs)) == (["x"], ["negated"])
    assert len(program._bundle.plan.main.launches) == 1 and not program._bundle.weights
    for unused in ({}, {"other": None}, {"other": X, "sized": X}):
        np.testing.assert_array_equal(program.run({"x": X} | unused)["negated"], -X)
    with pytest.raises(farm.FarmError, match='missing input "x"; unknown input "z"\n'):
        program.run({"other": X, "z": X})


def test_outputs_come_in_the_order_asked_for_and_an_input_may_give_only_its_size():
    program = farm.compile(MODEL, outputs=["zeros", "product", "zeros"])
    results = program.run({"other": X, "sized": X[0]})
    assert list(results) == ["zeros", "product"] and results["zeros"].tolist() == [0] * 3
    np.testing.assert_array_equal(results["product"], X @ W)


def test_the_outputs_of_a_kernel_are_chosen_too():
    steps = op("Neg", [tensor("x")], tensor("a")), op("Abs", [tensor("z")], tensor("b"))
    source = kernel(*steps, inputs=[tensor("x"), tensor("z")], outputs=[tensor("a"), tensor("b")])
    results = farm.compile(source, outputs=["b"]).run({"z": -X})
    assert list(results) == ["b"]
    np.testing.assert_array_equal(results["b"], X)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["negate"], 'no output "negate"(?s:.*)did you mean "negated"'), ([], "one or more"), ("odd", "a list")],
)
def test_bad_choices_are_refused(outputs, message):
    with pytest.raises(UsageError, match=message):
        farm.compile(MODEL, outputs=outputs)


def test_outputs_are_written_into_the_callers_arrays():
    program = farm.compile(MODEL, outputs=["negated", "product", "places", "same"])
    expected = {"negated": -X, "places": np.array(X.nonzero()), "same": X}
    memory = np.zeros(7, np.float32)
    out = {"negated": memory[1:].reshape(2, 3), "places": np.zeros((2, 5), np.int64), "same": X * 0}
    results = program.run({"x": X, "other": X}, out=out)
    for name, array in out.items():
        assert results[name] is array
        np.testing.assert_array_equal(array, expected[name])
    np.testing.assert_array_equal(results["product"], X @ W)
    program.run({"x": X + 1, "other": X})
    assert memory.tolist() == [0, *-X.ravel()]
    with pytest.raises(farm.FarmError, match=r'out "places": expected shape \[2, 6\], but got \[2, 5\]'):
        program.run({"x": X + 1, "other": X}, out=out)


def test_an_assigned_input_is_copied_to_its_destination():
    x, destination = X.copy(), X * 0
    assert farm.compile(ASSIGN).run({"x": x}, out={"x": destination})["x"] is destination
    np.testing.assert_array_equal([x, destination], [X * X] * 2)


def test_bad_destinations_are_refused_before_anything_is_written():
    program = farm.compile(MODEL, outputs=["negated", "same"])
    memory, good, frozen = np.ones(12, np.float32), X * 0, X * 0
    frozen.flags.writeable = False
    for array, message in (
        (np.zeros((3, 2), np.float32), r"expected shape \[2, 3\], but got \[3, 2\]"),
        (np.zeros((2, 3)), "expected dtype float32, but got float64"),
        (np.zeros((2, 3), ">f4"), "expected dtype float32, but got >f4"),
        (np.zeros((3, 2), np.float32).T, "C-contiguous"),
        (np.ndarray((2, 3), np.float32, np.zeros(25, np.uint8), 1), "aligned"),
        (frozen, "read-only"),
        (X.tolist(), "expected a NumPy array, not list"),
        (memory[5:11].reshape(2, 3), 'overlaps the input "x"'),
        (good, 'overlaps out "negated"'),
    ):
        with pytest.raises(farm.FarmError, match=f'out "same": .*{message}'):
            program.run({"x": memory[:6].reshape(2, 3)}, out={"negated": good, "same": array})
        assert not good.any()
    for out, message in (({"y": good}, 'unknown output "y"'), ([good], "out must be a dict")):
        with pytest.raises(farm.FarmError, match=message):
            program.run({"x": X}, out=out)


def test_a_session_takes_destinations_and_a_bad_one_costs_no_step():
    session, oracle = MEANS.compile(outputs=["y"]).session(), Oracle(MEANS)
    feed, y = oracle.feed(2), np.zeros((1, 2, 32), np.float32)
    for out, message in (({"y": y[:, :1]}, "expected shape"), ({"present": y}, "unknown output")):
        with pytest.raises(farm.FarmError, match=message):
            session.run(feed, out=out)
    assert session.run(feed, out={"y": y})["y"] is y
    np.testing.assert_allclose(y, oracle.run(feed), 0, 1e-5)
