"""Verify jobs for a GPU, on the stand-in driver."""

import json
from contextlib import closing

import pytest

import farm
from farm.models import cache
from farm.models.queue import jobs
from farm.models.storage.database import Database
from farm.runtime.targets import TARGETS
from farm.workers.verify.gpu import GpuVerifier
from tests.batch_inputs import farm_process, kernel, write_kernel

SM80 = TARGETS["cuda-sm80"]

pytestmark = pytest.mark.usefixtures("stand_in_driver")


def built(home, size):
    """A kernel's JSON and its PTX."""
    [(key, ptx)] = farm.compile(kernel(size), target=SM80.name)._bundle.code[SM80.name].kernels.items()
    with closing(Database.in_folder(home)) as database, database.reading() as db:
        return cache.read_kernels(db, [key])[key], ptx


def test_a_local_gpu_verifies_what_it_runs_and_a_full_one_gives_no_verdict(home, tmp_path, monkeypatch):
    def submit():
        options = "--target=cuda-sm80", "--target=cuda-sm90", "--verify", "--json"
        return json.loads(
            farm_process("submit", write_kernel(tmp_path / "k.json"), *options).communicate()[0]
        )

    monkeypatch.setenv("STAND_IN_CAPABILITY", "86")
    monkeypatch.setenv("STAND_IN_MEMORY", "100")
    assert "out of GPU memory" in submit()["results"][0]["error"]
    with closing(Database.in_folder(home)) as database, database.reading() as db:
        assert db.exec_driver_sql("SELECT max(attempts) FROM jobs").scalar() == jobs.MAX_ATTEMPTS
    monkeypatch.delenv("STAND_IN_MEMORY")
    summary = submit()
    assert (summary["cached"], summary["unverified_by_target"]) == (2, {"cuda-sm90": 1})


def test_a_process_is_kept_until_a_kernel_faults_in_it(home):
    (small, fitting), (_, too_large) = built(home, 8), built(home, 4096)
    with closing(GpuVerifier(60)) as verifier:
        assert verifier.verify(small, fitting, SM80) is None
        first = verifier._child._process
        assert first.poll() is None
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in verifier.verify(small, too_large, SM80)
        assert first.poll() is not None
        assert verifier.verify(small, fitting, SM80) is None


def test_a_process_that_takes_too_long_ends_itself(home):
    with (
        closing(GpuVerifier(1e-6)) as verifier,
        pytest.raises(farm.FarmError, match="took longer than the limit"),
    ):
        verifier.verify(*built(home, 8), SM80)
