import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from farm.errors import FarmError
from farm.runtime.plan import Routine, StoredWeight
from farm.runtime.program import Program
from farm.runtime.weights import initialise
from tests.runtime.programs import HOST, buffer, bundle, code, launch, tensor, weighted_sum


def unaligned(array):
    result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    result[...] = array
    return result


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype)


LAYOUTS = [np.copy, unaligned, lambda x: x.repeat(2)[::2], lambda x: x.astype(">i8")]


def accumulate():
    """x += y; z = x + y"""
    launches = [launch("add", "i0 i1 i0", 4), launch("add", "i0 i1 o1", 4)]
    return Program(bundle(launches, {"x": [4], "y": [4]}, {"x": [4], "z": [4]}))


def test_one_program_runs_every_size_and_results_stay_valid():
    program, rng = Program(weighted_sum()), np.random.default_rng(0)
    feeds = [rng.integers(-99, 99, (2, n)) for n in (3, 3, 3, 0, 1, 300_000, 17, 17, 17)]
    results = [program.run({"x": x, "y": y})["z"] for x, y in feeds]
    for (x, y), z in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(z, 3 * x + 2 * y, strict=True)


@pytest.mark.parametrize("keep", [lambda z: z[1:], memoryview, lambda z: z.view(np.uint8).T[::2]])
def test_memory_is_reused_only_when_no_view_of_it_is_left(keep):
    program, x = Program(weighted_sum()), np.arange(10_000)
    z = program.run({"x": x, "y": x})["z"]
    place, view = z.ctypes.data, keep(z)
    before = bytes(view)
    del z
    other = program.run({"x": -x, "y": -x})["z"]
    assert bytes(view) == before
    assert place % 64 == other.ctypes.data % 64 == 0
    del view
    assert program.run({"x": x, "y": x})["z"].ctypes.data == place


@pytest.mark.parametrize("layout", [*LAYOUTS, read_only, np.ndarray.tolist])
def test_any_layout_is_read_and_left_alone(layout):
    x = layout(np.arange(5))
    assert Program(weighted_sum()).run({"x": x, "y": x})["z"].tolist() == [0, 5, 10, 15, 20]
    assert list(x) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_assigned_input_is_written_in_the_callers_array(layout):
    x = layout(np.arange(4))
    outputs = accumulate().run({"x": x, "y": np.full(4, 10)})
    assert outputs["x"] is x
    assert (x.tolist(), outputs["z"].tolist()) == ([10, 11, 12, 13], [20, 21, 22, 23])


def test_a_read_only_assigned_input_comes_back_as_a_new_array():
    x = read_only(np.arange(4))
    assert accumulate().run({"x": x, "y": np.full(4, 10)})["x"].tolist() == [10, 11, 12, 13]
    assert x.tolist() == [0, 1, 2, 3]


def test_an_input_that_overlaps_an_assigned_one_is_read_as_it_was():
    memory = np.arange(5)
    assert accumulate().run({"x": memory[1:], "y": memory[:4]})["z"].tolist() == [1, 4, 7, 10]
    assert memory.tolist() == [0, 1, 3, 5, 7]


def test_two_assigned_inputs_may_interleave_but_not_share():
    shapes = {"x": [2], "y": [2]}
    program = Program(bundle([launch("add", "i0 i0 i0", 2), launch("add", "i1 i0 i1", 2)], shapes, shapes))
    memory = np.arange(4)
    program.run({"x": memory[::2], "y": memory[1::2]})
    assert memory.tolist() == [0, 1, 4, 7]
    with pytest.raises(FarmError, match='input "x": it shares memory with "y"'):
        program.run({"x": memory[:2], "y": memory[1:3]})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ([[1], [1]], "expected a dict"),
        ({"x": [1], "Y": [1]}, 'missing input "y"; unknown input "Y"'),
        ({"x": [1.0], "y": [1]}, 'input "x": expected dtype int64, but got float64'),
        ({"x": None, "y": [1]}, "but got object"),
        ({"x": [1, [2]], "y": [1]}, 'input "x": not an array'),
        ({"x": [[1]], "y": [1]}, r"expected shape \[n\], but got \[1, 1\]"),
        ({"x": [1] * 9, "y": [1] * 9}, 'input "x": axis 0 is 9, but n was compiled for 1 to 8'),
        ({"x": [1, 2], "y": [1]}, 'input "y": axis 0 is 1, but n is 2, from axis 0 of input "x"'),
    ],
)
def test_wrong_inputs_are_explained(feeds, message):
    with pytest.raises(FarmError, match=message):
        Program(weighted_sum((1, 8))).run(feeds)


def test_shapes_are_shown_and_checked_under_the_users_names():
    inputs = {"mask": [2, "s0 + s1"], "x": ["s0"], "y": ["s1"]}
    program = Program(bundle([], inputs, {"z": ["2*s0"]}, symbols={"past": (0, None), "seq": (1, 9)}))
    assert program.inputs["mask"] == (np.int64, (2, "past + seq"))
    assert program.outputs["z"].shape == ("2*past",)
    with pytest.raises(FarmError, match=r"axis 1 is 4, but past \+ seq is 3"):
        program.run({"mask": np.zeros((2, 4), np.int64), "x": [1], "y": [1, 2]})
    with pytest.raises(FarmError, match=r"expected shape \[2, past \+ seq\], but got \[1, 3\]"):
        program.run({"mask": [[1, 2, 3]], "x": [1], "y": [1, 2]})


def test_a_bad_index_names_the_nodes_and_the_program_runs_on():
    gather = launch("gather", "w0 i0 o0", 999, 3, nodes=("lookup", "scale"))
    program = Program(bundle([gather], {"ids": [999]}, {"z": [999]}, weights=[np.array([5, 6, 7])]), 2)
    for position in (0, 998):
        with pytest.raises(FarmError, match='nodes "lookup", "scale": an index is out of range'):
            program.run({"ids": 3 * (np.arange(999) == position)})
        assert program.run({"ids": np.full(999, 2)})["z"].tolist() == [7] * 999


@pytest.mark.parametrize(
    ("shape", "arena", "message"),
    [
        (["s0", "s0"], 0, 'output "z".*cannot allocate'),
        ([0, "s0", "s0", "s0"], 0, 'output "z"'),
        (["5 - s0"], 0, "too small"),
        ([1], "s0*s0", "cannot allocate"),
        ([1], "s0*s0*s0*s0", "too large to address"),
    ],
)
def test_impossible_sizes_are_errors(shape, arena, message):
    program = Program(bundle([], {"x": [0, "s0"]}, {"z": shape}, symbols={"n": (0, None)}, arena=[arena]))
    with pytest.raises(FarmError, match=message):
        program.run({"x": np.empty((0, 2**30), np.int64)})


formulas = st.recursive(
    st.sampled_from(["s0", "s1"]) | st.integers(-9, 9).map(str),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["({} + {})", "({} - {})", "({} * {})", "({} // max({}, 1))", "min({}, {})", "max({}, {})"]
        ),
        inner,
        inner,
    ),
    max_leaves=7,
)


@given(formulas, st.integers(0, 40), st.integers(0, 40))
def test_dimensions_are_evaluated_as_python_does(formula, s0, s1):
    symbols = {"m": (0, None), "n": (0, None)}
    program = Program(
        bundle([launch("fill", "i0 i0 o0", 1, formula)], {"x": ["s0", "s1"]}, {"z": []}, symbols=symbols)
    )
    assert program.run({"x": np.zeros((s0, s1), np.int64)})["z"] == eval(formula, {"s0": s0, "s1": s1})


def test_initialise_runs_the_init_plan_and_copies_the_rest():
    source = [np.arange(3), np.arange(10, 16)[::2], np.arange(6).reshape(2, 3).T]
    plan = replace(
        weighted_sum().plan,
        weights=(StoredWeight(tensor(3, 2), buffer("w2")), StoredWeight(tensor(3), buffer("o0"))),
        init=Routine((launch("add", "w0 w1 a0", 3), launch("add", "a0 w0 o0", 3)), (24,)),
    )
    kept, computed = initialise(plan, source.__getitem__, HOST, code())
    assert (kept.tolist(), computed.tolist()) == (source[2].tolist(), [10, 14, 18])
    assert kept.ctypes.data % 64 == computed.ctypes.data % 64 == 0
