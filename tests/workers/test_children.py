"""Work in a child process: its limits, and what becomes of it when it is unwanted or orphaned."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from farm.errors import FarmError
from farm.workers.children import Child, Pool, Task
from farm.workers.confinement import Unwanted, confined, confining
from tests.farm.cluster import eventually


def is_running(pid):
    path = Path(f"/proc/{pid}/stat")
    return path.exists() and ") Z " not in path.read_text()


def test_a_call_has_limits_of_memory_and_time():
    with closing(Child()) as child:
        with pytest.raises(FarmError, match="not enough memory"):
            child.call(Task("it", bytes=50 << 20), bytearray, 200 << 20)
        assert len(child.call(Task("it"), bytes, 60 << 20)) == 60 << 20
        with pytest.raises(FarmError, match=r"napping took longer than the limit of 0\.05 s"):
            child.call(Task("napping", 0.05), time.sleep, 60)
        assert not child.is_usable


def test_a_child_is_kept_unless_it_dies():
    pool, pids = Pool(), []
    for function in (os.getpid, os.getpid, os.abort, os.getpid):
        with pool.borrowed() as child:
            try:
                pids.append(child.call(Task("it"), function))
            except FarmError as error:
                assert "it died with status -6" in error.message
    assert os.getpid() != pids[0] == pids[1] != pids[2]


def test_a_child_leaves_sigterm_to_its_parent():
    with closing(Child()) as child:
        pid = child.call(Task("it"), os.getpid)
        os.kill(pid, signal.SIGTERM)
        assert child.call(Task("it"), os.getpid) == pid


def test_work_that_is_no_longer_wanted_is_killed():
    polls = iter(range(3))

    def poll():
        if next(polls, None) is None:
            raise Unwanted

    assert confined("it", os.getpid) == os.getpid()
    with confining(poll):
        pid = confined("it", os.getpid)
        with pytest.raises(Unwanted):
            confined("it", time.sleep, 60)
    assert pid != os.getpid()
    assert not is_running(pid)


def test_a_busy_child_ends_with_its_parent():
    script = """import os, time; from farm.workers.children import Child, Task
child = Child(); print(child.call(Task("it"), os.getpid), flush=True)
child.call(Task("it"), time.sleep, 600, poll=lambda: os._exit(0))"""
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout)
    eventually(lambda: not is_running(pid), 20)
