"""The search on real kernels. Where an outcome matters, a table decides which code is faster."""

import msgspec
import pytest

from farm import ops
from farm.compiler import build
from farm.compiler.cpu import Lowered
from farm.compiler.cpu.knobs import Knobs, encode_knobs
from farm.ir import Graph, Symbol, document
from farm.runtime.targets import target_named
from farm.workers.tuner import Progress, family, search
from farm.workers.tuner.bench import Bench, packed_weights
from farm.workers.tuner.space import Space
from farm.workers.verify import verifier
from tests.compiler.kernels import tensor

HOST = target_named("host")
SHORT, NARROW = encode_knobs([Knobs(height=2)]), encode_knobs([Knobs(width=1)])


def dense(rows, depth=8, columns=64, activation=ops.Neg):
    x, panels = tensor(rows, depth), tensor(columns // ops.PANEL, depth, ops.PANEL)
    return Graph((x, panels), (activation(ops.MatMul()(x, ops.Unpack(columns)(panels))),))


def square(size):
    x = tensor(size)
    return document.encode(Graph((x,), (x * x,)))


KERNEL = document.encode(dense(24))


@pytest.fixture
def speeds(monkeypatch):
    """By artifact: its seconds, or a function from a bench's dimensions to them. Any other takes 1."""
    table = {}

    def timer(bench, artifact):
        seconds = table.get(artifact, 1)
        return lambda: seconds(*bench._dims) if callable(seconds) else seconds

    monkeypatch.setattr(Bench, "timer", timer)
    return table


def step(kernel=KERNEL, progress=None, seeds=()):
    return next(search(kernel, HOST, progress or Progress(), seeds, lambda _: None))


@pytest.mark.parametrize("rows", [24, Symbol("rows", 1, 64)], ids=str)
def test_a_search_on_the_real_clock_gives_code_that_is_right(rows):
    kernel = document.encode(dense(rows))
    progress = step(kernel, progress=step(kernel))
    assert len(progress.tried) == 3
    assert 0 < progress.best_seconds <= progress.default_seconds
    assert verifier.verify(kernel, build(kernel, HOST, progress.best), HOST) is None


def test_a_search_that_is_resumed_after_each_candidate_goes_the_same_way(speeds):
    kernel = square(4096)
    speeds[build(kernel, HOST, NARROW)] = 0.5
    whole = list(search(kernel, HOST, Progress(), (), lambda _: None))
    assert (whole[-1].best, whole[-1].best_seconds, whole[-1].exhausted) == (NARROW, 0.5, True)
    assert len(set(whole[-1].tried)) == len(whole[-1].tried) == len(whole)

    progress = Progress()
    for expected in whole:
        stored = msgspec.json.decode(msgspec.json.encode(progress), type=Progress)
        progress = step(kernel, progress=stored)
        assert progress == expected


def test_seeds_come_first_and_stale_ones_are_skipped(speeds):
    speeds[build(KERNEL, HOST, SHORT)] = 0.5
    assert step(seeds=['{"version":0}', '{"version":1,"stages":[{"width":5}]}', SHORT]).best == SHORT


def test_a_schedule_for_another_number_of_stages_still_leads_the_search(speeds):
    speeds[build(KERNEL, HOST, SHORT)] = 0.5
    former = encode_knobs([Knobs(), Knobs(height=2)])
    assert step(seeds=[former]).best == step(progress=Progress(former)).best == SHORT


@pytest.mark.parametrize(("seconds", "best"), [(0.8, SHORT), (1, SHORT), (1.01, SHORT), (1.1, "")])
def test_an_old_winner_stays_unless_the_default_beats_it(speeds, seconds, best):
    speeds[build(KERNEL, HOST, SHORT)] = seconds
    checked = step(progress=Progress(SHORT))
    assert (checked.best, checked.best_seconds) == (best, min(seconds, 1))


def test_a_candidate_that_cannot_be_built_has_lost(speeds, monkeypatch):
    taller = encode_knobs([Knobs(height=4)])
    built = {x: build(KERNEL, HOST, x) for x in ("", taller)}
    monkeypatch.setattr(Lowered, "build", lambda _, schedule: built[schedule])
    speeds[built[taller]] = 0.5
    assert step(progress=Progress(SHORT)).best == ""
    assert step(progress=step(seeds=[SHORT]), seeds=[SHORT, taller]).best == taller


def test_a_lucky_start_is_not_confirmed(speeds):
    times = iter([0.5] * 8)
    speeds[build(KERNEL, HOST, SHORT)] = lambda: next(times, 1)
    assert step(seeds=[SHORT]).best == ""


def test_fast_code_that_is_wrong_never_wins(speeds, monkeypatch):
    wrong, right = build(document.encode(dense(24, activation=ops.Abs)), HOST), build(KERNEL, HOST)
    monkeypatch.setattr(Lowered, "build", lambda _, schedule: wrong if schedule else right)
    speeds[wrong] = 0.5
    assert step(seeds=[SHORT]).best == step(progress=Progress(SHORT)).best == ""


@pytest.mark.parametrize(("slow_at", "best"), [(None, SHORT), (1, ""), (11, ""), (512, "")])
def test_a_dynamic_kernel_must_not_lose_at_another_size(speeds, slow_at, best):
    kernel = document.encode(dense(Symbol("rows", 1, 1024)))
    speeds[build(kernel, HOST, SHORT)] = lambda rows: {128: 0.5, slow_at: 1.2}.get(rows, 1)
    assert step(kernel, seeds=[SHORT]).best == best


def test_a_schedule_that_would_idle_threads_is_refused():
    coarse = encode_knobs([Knobs(task_work=1 << 19)])
    assert Space(Lowered(square(1 << 19), HOST)).identity(coarse) is None
    assert Space(Lowered(square(1 << 24), HOST)).identity(coarse) is not None


def test_threads_must_have_work_at_a_dynamic_kernels_smaller_sizes_too():
    x = tensor(Symbol("rows", 1, 128), 1 << 13)
    space = Space(Lowered(document.encode(Graph((x,), (ops.Tanh(x),))), HOST))
    assert space.identity(encode_knobs([Knobs(task_work=1 << 19)])) is None


def test_a_kernel_that_works_in_place_can_be_timed():
    x = tensor(1000)
    assert step(document.encode(Graph((x,), (x * x,), aliases=((0, 0),)))).default_seconds > 0


def test_a_family_ignores_sizes_but_not_ops():
    assert family(KERNEL) == family(document.encode(dense(Symbol("rows", 1, 64), 32, 128)))
    assert family(KERNEL) != family(document.encode(dense(24, activation=ops.Abs)))


def test_only_a_matmuls_panels_are_taken_for_weights():
    assert packed_weights(dense(24)) == [1]
    x, y = tensor(4, 16, 16), tensor(4, 16, 32)
    assert packed_weights(Graph((x, y), (ops.MatMul()(x, y),))) == []


def test_results_that_have_passed_need_no_second_reference(monkeypatch):
    checker = verifier.Verifier(KERNEL, HOST)
    wrong = build(document.encode(dense(24, activation=ops.Abs)), HOST)
    assert checker.fault(build(KERNEL, HOST)) is None
    assert checker.fault(wrong) and checker.fault(wrong)
    monkeypatch.delattr(verifier, "compare")
    assert checker.fault(build(KERNEL, HOST, SHORT)) is None
