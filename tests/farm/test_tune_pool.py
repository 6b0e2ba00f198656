"""A tune pool on real PostgreSQL and Redis."""

import onnx

from farm.models.queue.jobs import Kind
from farm.runtime.targets import cpu_model
from tests.farm.cluster import eventually
from tests.farm.rig import HOST, QUICK, Rig
from tests.tuning_inputs import matmul

# Each worker is a machine of its own. A search has two candidates, and `hold-searches` stops it between them.
MACHINES = {
    "workers/tuner/tuning.py": """
MACHINE_LOCK = CONTROLS / f"machine-{os.getpid()}"
def _store(self, progress, *arguments, store=_Search._store, **options):
    progress = msgspec.structs.replace(progress, exhausted=len(progress.tried) > 2)
    goes_on = store(self, progress, *arguments, **options)
    with (CONTROLS / "steps").open("a") as steps:
        steps.write(f"{self._job.subject}:{len(progress.tried)}\\n")
    while (CONTROLS / "hold-searches").exists():
        time.sleep(0.01)
    return goes_on
_Search._store = _store
"""
}


def test_a_worker_that_waits_for_its_machine_can_be_drained(tmp_path, postgres, redis):
    onnx.save(matmul(), tmp_path / "m.onnx")
    stuck = """
def _lock_machine(held, is_dismissed, lock=_lock_machine):
    lock(held, is_dismissed)
    (CONTROLS / "waiting").touch()
    return lock(held, is_dismissed)
"""
    patches = {name: text + stuck for name, text in MACHINES.items()}
    with Rig(tmp_path, postgres, redis, QUICK | patches) as rig:
        rig.staff(worker=1, scheduler=1)
        waiter = rig.start("worker", "--tune")
        [queue] = rig.fingerprints.queues([Kind.TUNE], [HOST])
        eventually(lambda: rig.staffing()[queue] == 1)
        rig.submit(tmp_path / "m.onnx", cpu=cpu_model(), tune_seconds=1000)
        eventually((rig.controls / "waiting").exists)
        assert waiter.stop() == 0
        # The job may be queued still, or withdrawn now that its pool has gone; but nobody has taken it.
        assert not rig.jobs("running", "done", kind="tune")
        assert not (rig.controls / "steps").exists()


def test_searches_are_spread_over_the_pool_and_outlive_a_worker(tmp_path, postgres, redis):
    models = tmp_path / "models"
    models.mkdir()
    for rows in (24, 30):
        onnx.save(matmul(rows), models / f"{rows}.onnx")
    with Rig(tmp_path, postgres, redis, QUICK | MACHINES) as rig:
        steps = rig.controls / "steps"
        steps.touch()
        (rig.controls / "hold-searches").touch()
        rig.staff(worker=1, scheduler=1)
        doomed, _ = (rig.start("worker", "--tune") for _ in range(2))
        [queue] = rig.fingerprints.queues([Kind.TUNE], [HOST])
        eventually(lambda: rig.staffing()[queue] == 2)

        batch = rig.submit(models, cpu=cpu_model(), tune_seconds=1000)
        eventually(lambda: len(steps.read_text().split()) == 2)
        assert len({job.worker for job in rig.jobs("running", kind="tune")}) == 2
        assert rig.finish(rig.submit(rig.kernels(1))).counts.built == 1  # tuning holds up no build
        assert rig.finish(rig.submit(models, cpu="another", tune_seconds=1000)).tuning.untuned

        doomed.kill()
        (rig.controls / "hold-searches").unlink()
        tuning = rig.finish(batch).tuning
        assert (tuning.searches, tuning.untuned) == (2, [])
        eventually(lambda: len(steps.read_text().split()) >= 4)
        assert len(set(steps.read_text().split())) == len(steps.read_text().split())  # none was repeated
        assert rig.finish(rig.submit(models, cpu=cpu_model(), tune_seconds=1000)).tuning.searches == 0
