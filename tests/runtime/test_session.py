"""Sessions, against ONNX Runtime fed with its own outputs."""

import copy
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest
from onnx import helper

import farm
from farm.errors import UsageError
from farm.formats import Options, read
from farm.runtime.bytecode import Register
from farm.runtime.session import Session
from tests.formats.evaluation import run_onnx_runtime
from tests.formats.single_ops import floats, given, integers, model_of, scales
from tests.stateful import (
    CONCAT,
    FIXED,
    GROUPED,
    GROWING,
    MEANS,
    MIXED,
    REPLACED,
    STATE,
    WORDS,
    Oracle,
    Stateful,
)

CASES = GROWING | FIXED | REPLACED | {"mixed": MIXED}
BLOCKS = {"domain": "com.microsoft", "bits": 4, "block_size": 32}


@pytest.fixture(scope="module")
def one_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def shared_kernels(home, one_home, monkeypatch):
    monkeypatch.setenv("FARM_HOME", str(one_home))


@cache
def program_of(name):
    return CASES[name].compile()


def started(name, *counts, batch=1):
    session, oracle = program_of(name).session(), Oracle(CASES[name], batch)
    oracle.check(session, *counts)
    return session, oracle


def state_of(case):
    return read(case.model, case.dims, Options(state=tuple(STATE.items()))).state


@pytest.mark.parametrize("name", GROWING)
def test_a_cache_that_grows_is_held_in_place(name):
    state = state_of(GROWING[name])
    assert state.growth and not state.replaced and None not in state.held


@pytest.mark.parametrize("name", FIXED)
def test_a_cache_of_fixed_size_is_held_in_place(name):
    state = state_of(FIXED[name])
    assert not state.growth and not state.replaced and set(state.held) == {None}


@pytest.mark.parametrize("name", CASES)
def test_steps_equal_onnx_runtime_and_so_do_those_after_a_reset(name):
    session, _ = started(name, 11, 1, 1, batch=3)
    assert not any(name.startswith("past") for name in program_of(name).inputs)
    assert list(program_of(name).outputs) == ["y"]
    session.reset()
    Oracle(CASES[name]).check(session, 1, 1, 3, 12, 1)


@pytest.mark.parametrize("name", ["grouped", "stacked", "transposed and back", "time first"])
def test_the_capacity_grows_by_itself(name):
    session, _ = started(name, 80, 47, 1, 1, 127, 1, 200, 1)
    assert session.length == 458


def test_a_batch_may_be_padded_on_the_right():
    session, oracle = started("grouped", batch=3)
    mask = (np.arange(12) < np.array([[12], [4], [1]])).astype(np.int64)
    for tokens in (12, 1, 1, 1):
        feed = oracle.feed(tokens) | {"mask": mask}
        valid = mask[:, -tokens:] > 0
        np.testing.assert_allclose(session.run(feed)["y"][valid], oracle.run(feed)[valid], 0, 1e-5)
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["concat", "grouped", "means"])
def test_random_steps_cuts_and_copies_equal_the_pure_function(name, seed):
    rng = random.Random(seed)
    session, oracle = started(name, batch=1 if name == "grouped" else 2)
    axis, empty = 1 if name == "means" else 2, oracle.snapshot
    sessions = [(session, empty)]
    for _ in range(40):
        session, oracle.snapshot = sessions.pop(rng.randrange(len(sessions)))
        action = rng.choices(["step", "cut", "copy", "reset"], [4, 3, 2, 1])[0]
        length, state = oracle.snapshot
        if action == "cut" or length > 400:
            session.truncate(length := rng.randint(0, min(length, 400)))
            oracle.snapshot = length, {name: x.take(range(length), axis) for name, x in state.items()}
        elif action == "copy":
            sessions.append((rng.choice([Session.copy, copy.copy, copy.deepcopy])(session), oracle.snapshot))
        elif action == "reset":
            session.reset()
            oracle.snapshot = empty
        oracle.check(session, rng.choice((1, 1, 2, 9, 70, 130)))
        assert session.length == oracle.snapshot[0]
        sessions.append((session, oracle.snapshot))


@pytest.mark.parametrize("name", ["tensor scatter", "lstm", "window", "mixed"])
def test_other_state_is_copied_but_cannot_be_cut_back(name):
    session, oracle = started(name, 3)
    twin, before = session.copy(), oracle.snapshot
    with pytest.raises(farm.FarmError, match=r'cannot be cut back: the state "past\w*" keeps no history'):
        session.truncate(1)
    oracle.check(session, 2, 1)
    oracle.snapshot = before
    oracle.check(twin, 1, 4)


CACHE, APPEND = "float[b, p, 32] past", "present = Concat<axis = 1>(past, x)"
ROWS = "n = Shape<start = 1>(mask) rows = Slice(table, a0, n, a0)"
SCATTER = FIXED["scatter nd"]


@pytest.mark.parametrize(
    "case",
    [
        Stateful(CACHE, f"{APPEND} y = Identity(present)"),
        Stateful(CACHE, f"{APPEND} y = Transpose(past)"),
        Stateful(CACHE, f"{APPEND} n = Neg(x) y = Concat<axis = 1>(past, n)"),
        Stateful(CACHE, f"{APPEND} kept = Relu(present) at = NonZero(kept) y = Cast<to = 1>(at)"),
        Stateful(CACHE, "n = Neg(x) present = Concat<axis = 1>(past, x, n) y = Neg(present)"),
        Stateful(
            "float[b, 1, 32] past", "m = ReduceMean(x, a1) present = Add(past, m) y = Identity(present)"
        ),
        Stateful(
            f"{CACHE}, float[b, q, 32] past2",
            f"""{APPEND} m = ReduceSum(x, a1) present2 = Concat<axis = 1>(past2, m)
            y = Concat<axis = 1>(present, present2)""",
        ),
        replace(SCATTER, body=SCATTER.body.replace("ReduceSum(present, a0)", "Sub(present, past)")),
    ],
    ids=["new", "old", "two appends", "data", "three parts", "replaced", "two rates", "before and after"],
)
def test_an_output_made_from_the_state_is_right_and_is_the_callers_to_change(case):
    session, oracle = case.compile().session(), Oracle(case, 2)
    for tokens in (2, 1, 3):
        feed = oracle.feed(tokens)
        np.testing.assert_allclose(y := session.run(feed)["y"], oracle.run(feed), 0, 1e-5, strict=True)
        y.fill(np.nan)


def test_a_copy_keeps_the_code_of_its_original():
    """Threads that start a program at the same time may each map its code."""
    program, oracle = MEANS.compile(), Oracle(MEANS)
    oracle.check(session := program.session(), 3)
    del program._executable
    program._idle.clear()
    session = session.copy()
    oracle.check(session, 2)


def test_sessions_of_one_program_run_at_once():
    prompt, oracle = started("grouped", 20)

    def talk(seed):
        own = Oracle(GROUPED)
        own.snapshot = oracle.snapshot
        own.check(twins[seed], 1 + 30 * seed, *[1] * 30)
        return twins[seed].length

    twins = [prompt.copy() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(talk, range(4))) == [51, 81, 111, 141]


def test_the_same_model_without_state_is_a_pure_function():
    program, oracle = MEANS.compile(state=None), Oracle(MEANS)
    for tokens in (3, 1):
        feed = oracle.feed(tokens)
        found = program.run(feed | oracle.snapshot[1])
        np.testing.assert_allclose(found["y"], oracle.run(feed), 0, 1e-5)
        np.testing.assert_array_equal(found["present"], oracle.snapshot[1]["past"])


def state_bytes(session):
    return sum(block.size for block in session._machine._state.values())


def test_a_float16_cache_is_close_and_half_the_size():
    session = GROUPED.compile(cache_dtype="float16").session()
    Oracle(GROUPED).check(session, 20, 1, 120, 1, tolerance=1e-2)
    wide, _ = started("grouped", 20, 1, 120, 1)
    assert 0.5 <= state_bytes(session) / state_bytes(wide) < 0.55  # which leaves room for the cached lengths


def test_a_float16_cache_holds_the_rounded_rows():
    case = replace(MEANS, body="present = Concat<axis = 1>(past, x) y = Neg(present)")
    session, oracle = case.compile(cache_dtype="float16").session(), Oracle(case, 2)
    for tokens in (3, 1, 130):
        feed = oracle.feed(tokens)
        np.testing.assert_array_equal(session.run(feed)["y"], oracle.run(feed).astype(np.float16))


@pytest.mark.parametrize("name", ["grouped", "tensor scatter", "window"])
def test_a_bundle_remembers_its_state(name, tmp_path):
    program_of(name).save(tmp_path / "a.farm")
    loaded = farm.load(tmp_path / "a.farm")
    Oracle(CASES[name]).check(loaded.session(), 5, 1)
    loaded.save(tmp_path / "b.farm")
    assert (tmp_path / "a.farm").read_bytes() == (tmp_path / "b.farm").read_bytes()


def test_the_kernels_of_a_decoder_pass_verification():
    Oracle(GROUPED).check(GROUPED.compile(verify=True).session(), 2, 1)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (replace(MEANS, dims={"t": (1, 24)}), "t would be 25, but was compiled for 1 to 24"),
        (replace(MEANS, dims={"p": (0, 23), "s": 1}), "length is 24, but p was compiled for 0 to 23"),
        (  # the reader finds that the table's 24 rows limit the total
            replace(MEANS.renamed(" p,", " ?,"), body=f"{MEANS.body} {ROWS} unused = Mul(kept, rows)"),
            "t would be 25, but was compiled for 0 to 24",
        ),
    ],
    ids=["total", "past", "table"],
)
def test_a_length_past_its_range_is_refused(case, message):
    session, oracle = case.compile().session(), Oracle(case)
    oracle.check(session, *[1] * 24)
    with pytest.raises(farm.FarmError, match=message):
        session.run(oracle.feed(1))
    assert session.length == 24


def test_state_whose_size_is_a_formula_is_checked_at_each_step():
    case = replace(MEANS, body=f"{APPEND} {ROWS} y = Mul(present, rows)")
    session, oracle = case.compile().session(), Oracle(case)
    for length in (0, 3):
        with pytest.raises(
            farm.FarmError, match=f'"past": axis 1 is {length}, but these inputs need .* is 7'
        ):
            session.run({"ids": ones(1, 1), "mask": ones(1, 8)})
        oracle.check(session, 2, 1)


def test_a_fixed_cache_whose_size_is_a_formula_is_checked_at_each_step():
    body = """row = ReduceSum<keepdims = 0>(x) present = ScatterND(past, a0, row)
        sums = ReduceSum<keepdims = 0>(x, a12) one = Unsqueeze(row, a0) longer = Concat<axis = 0>(sums, one)
        y = MatMul(longer, present)"""
    session = Stateful("float[n] past", body).compile().session()
    session.run({"ids": ones(1, 1)})
    with pytest.raises(
        farm.FarmError, match=r'"past": axis 0 is 2, but these inputs need b \+ 1, which is 9'
    ):
        session.run({"ids": ones(8, 1)})


@pytest.mark.parametrize(("stored", "derived"), [("table", "matrix"), ("matrix", "table")])
def test_tied_embeddings_are_stored_once(stored, derived):
    nodes = [
        helper.make_node("Transpose", [stored], [derived]),
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node("MatMul", ["x", "matrix"], ["y"]),
    ]
    table, ids = floats(200, 24) / 4, given(integers, "b", "s", low=-200, high=200, dtype=np.int64)
    table[:, 0] = 1e-40  # a lookup keeps even a subnormal number
    model, feed = model_of(nodes, {"ids": ids, stored: table if stored == "table" else table.T}, ["x", "y"])
    program = farm.compile(model)
    results = program.run(feed)
    np.testing.assert_array_equal(results["x"], table[feed["ids"]])
    np.testing.assert_allclose(results["y"], table[feed["ids"]] @ table.T, 0, 1e-5)
    assert sum(x.nbytes for x in program._bundle.weights) < 2 * table.nbytes


def test_tied_embeddings_of_four_bits_are_stored_once():
    nodes = [
        helper.make_node("Reshape", ["packed", "rows"], ["table"]),
        helper.make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["x"], **BLOCKS),
        helper.make_node("MatMulNBits", ["x", "packed", "scales"], ["y"], K=64, N=200, **BLOCKS),
    ]
    packed, ids = integers(200, 2, 16), given(integers, "b", "s", high=200, dtype=np.int64)
    operands = {"ids": ids, "packed": packed, "scales": scales(200, 2), "rows": np.int64([200, 32])}
    model, feed = model_of(nodes, operands, ["y"])
    program = farm.compile(model)
    np.testing.assert_allclose(program.run(feed)["y"], run_onnx_runtime(model, feed)["y"], 0, 1e-5)
    assert sum(x.nbytes for x in program._bundle.weights) < 2 * packed.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"cache*": "present*"}}, r'"cache\*" matches no input(?s:.*)"past_k"'),
        ({"state": {"past*": "next*"}}, r'"next\*" matches no output(?s:.*)"next_k"'),
        ({"state": {"past*": "present_k"}}, r"the same number of \*"),
        ({"state": {"past*": "present*", "past_k": "present_v"}}, '"past_k" is paired with both'),
        ({"state": {"ids": "y"}}, 'state "ids": its output has another dtype or number of axes'),
        (
            {"dims": {"p": 7, "s": 1}},
            "axis 2 is 7, but that of its output is 8(?s:.*)leave its dimension dynamic",
        ),
        ({"dims": {"p": (1, 9)}}, "axis 2 starts empty"),
        ({"state": ["past"]}, "state must be a dict"),
        ({"outputs": ["present_k"]}, '"present_k" is state'),
        ({"cache_dtype": "int8"}, "int8"),
        ({"cache_dtype": "float16", "state": None}, "no state is a cache"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        CONCAT.compile(**options)


def test_an_axis_that_nothing_gives_a_size_is_refused():
    case = replace(MEANS, inputs="float[n] past", body="present = Neg(past) y = Neg(x)")
    with pytest.raises(UsageError, match=r"nothing gives axis 0 a size(?s:.*)--dim n=N"):
        case.compile()


def test_a_program_with_state_runs_only_in_a_session():
    with pytest.raises(farm.FarmError, match=r"program.session\(\)"):
        program_of("means").run(Oracle(MEANS).feed(1))


def ones(*shape):
    return np.ones(shape, np.int64)


@pytest.mark.parametrize("name", ["concat", "grouped"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"mask": ones(1, 5)}, '"mask": axis 1 is 5, but .* is 6, from .*the session\'s length of 5'),
        ({"mask": ones(1, 7)}, '"mask": axis 1 is 7, but .* is 6, from .*the session\'s length of 5'),
        ({"ids": ones(2, 1), "mask": ones(2, 6)}, "axis 0 is 2, but the session's b is 1(?s:.*)reset"),
        ({"ids": ones(1, 1) * WORDS}, "embed.*out of range(?s:.*)from 5 to 6 tokens"),
        ({"ids": ones(1, 200) * WORDS, "mask": ones(1, 205)}, "out of range(?s:.*)from 5 to 205 tokens"),
        ({"ids": np.ones((1, 1))}, "expected dtype int64"),
    ],
)
def test_a_refused_step_leaves_the_session_as_it_was(name, wrong, message):
    session, oracle = started(name, 5)
    with pytest.raises(farm.FarmError, match=message):
        session.run(oracle.feed(1) | wrong)
    assert session.length == 5
    oracle.check(session, 1, 2)


def test_state_that_is_passed_in_is_refused():
    session, oracle = started("means")
    with pytest.raises(farm.FarmError, match=r'unknown input "past"(?s:.*)the session has it'):
        session.run(oracle.feed(1) | oracle.snapshot[1])


def test_a_failed_first_step_does_not_fix_the_batch():
    session, oracle = started("means", batch=2)
    with pytest.raises(farm.FarmError, match="out of range"):
        session.run({"ids": ones(3, 1) * WORDS, "mask": ones(3, 1)})
    oracle.check(session, 2)


def test_a_context_past_the_tables_is_refused():
    session, oracle = started("grouped", 599, 1)
    with pytest.raises(
        farm.FarmError, match="has 601 tokens, but the model's tables of positions end at 600"
    ):
        session.run(oracle.feed(1))
    session.truncate(0)
    Oracle(GROUPED).check(session, 2)


def test_a_mask_that_counts_too_few_tokens_does_not_overwrite_the_cache():
    session, oracle = started("grouped", 5)
    twin, feed = session.copy(), oracle.feed(2)
    with pytest.raises(farm.FarmError, match=r"the mask or \"seqlens_k\" disagrees with the length"):
        session.run(feed | {"mask": np.int64([[0, 0, 0, 0, 0, 0, 1]])})
    with pytest.raises(farm.FarmError, match=r"the mask or \"seqlens_k\" disagrees with the session"):
        session.run(feed | {"mask": np.int64([[0, 0, 0, 1, 1, 1, 1]])})
    np.testing.assert_array_equal(session.run(feed)["y"], twin.run(feed)["y"])


@pytest.mark.parametrize("length", [-1, 6, 2.0, True, None])
def test_a_bad_length_to_cut_back_to_is_refused(length):
    session, oracle = started("means", 5)
    with pytest.raises(farm.FarmError, match=f"from 0 to the session's 5, not {length}"):
        session.truncate(length)
    oracle.check(session, 1)


@pytest.mark.parametrize("name", ["tensor scatter", "scatter nd"])
def test_a_failed_step_on_a_fixed_cache_needs_a_reset(name):
    session, oracle = started(name, 39)
    with pytest.raises(farm.FarmError, match="expected dtype"):  # which is found before anything is written
        session.run(oracle.feed(1) | {"ids": np.ones((1, 1))})
    oracle.check(session, 1)
    with pytest.raises(farm.FarmError, match="out of range"):
        session.run(oracle.feed(1))
    for use in (session.copy, lambda: session.run(oracle.feed(1))):
        with pytest.raises(farm.FarmError, match=r"may have overwritten the state(?s:.*)reset the session"):
            use()
    session.reset()
    Oracle(CASES[name]).check(session, 3, 1)


def test_a_context_past_a_fixed_past_is_refused():
    session, oracle = started("grouped with a fixed past", 39, 1)
    with pytest.raises(farm.FarmError, match="axis 1 is 41, but t was compiled for 0 to 40"):
        session.run(oracle.feed(1))


def test_a_second_thread_is_refused():
    session, oracle = started("means", 2)
    feed, entered, may_leave = oracle.feed(1), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            entered.set()
            may_leave.wait()
            return feed["ids"]

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(session.run, feed | {"ids": Slow()})
        try:
            entered.wait(60)
            for use in (lambda: session.run(feed), lambda: session.truncate(0), session.reset, session.copy):
                with pytest.raises(farm.FarmError, match="another thread is using this session"):
                    use()
        finally:
            may_leave.set()
    np.testing.assert_allclose(first.result()["y"], oracle.run(feed), 0, 1e-5)


def test_a_signal_that_comes_while_the_kernels_run_leaves_the_session_as_it_was():
    session, oracle = started("grouped", 3)
    feed, advance = oracle.feed(2), session._machine._advance

    def advance_and_be_interrupted():
        """As Python handles a signal once the native code has returned."""
        status = advance()
        if not status and not session._machine.registers[Register.REQUEST]:
            session._machine._advance = advance
            raise KeyboardInterrupt
        return status

    session._machine._advance = advance_and_be_interrupted
    with pytest.raises(KeyboardInterrupt):
        session.run(feed)
    assert session.length == 3
    oracle.check(session, 2, 1)


def test_a_session_keeps_no_working_memory_even_after_a_failure():
    session, oracle = started("means", 3)
    with pytest.raises(farm.FarmError, match="out of range"):
        session.run({"ids": ones(1, 500) * WORDS, "mask": ones(1, 503)})
    assert session._machine.held == 0
    oracle.check(session, 500)


def interrupted(step, at):
    """Call `step`, with a KeyboardInterrupt at its `at`th call or return. True if it came to that."""
    events = count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(events) == at:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("name", "tokens"), [("mixed", 130), ("scatter nd", 2)])
def test_an_interrupted_step_is_taken_whole_or_not_at_all_or_asks_for_a_reset(name, tokens):
    prompt, oracle = started(name, 3)
    first = oracle.feed(tokens)
    retried = oracle.run(first)
    second = oracle.feed(1)
    following, outcomes = oracle.run(second), set()
    for at in count():
        session = prompt.copy()
        if not interrupted(lambda: session.run(first), at):  # noqa: B023
            break
        try:
            if session.length <= 3:
                np.testing.assert_allclose(session.run(first)["y"], retried, 0, 1e-5)
            np.testing.assert_allclose(session.run(second)["y"], following, 0, 1e-5)
            outcomes.add("usable")
        except farm.FarmError as error:
            outcomes.add(error.hint)
    assert outcomes == ({"usable", "reset the session"} if name in FIXED else {"usable"})
