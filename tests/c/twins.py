"""One bundle in Python and in C. Both must always give the same bits, or the same message."""

from pathlib import Path

import farm
from tests.c.client import CError, build

SERVER = Path(__file__).with_name("server.c")
SANITIZED = "gcc", "-std=c11", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
THREAD_SANITIZED = "clang", "-std=c11", "-O1", "-g", "-fsanitize=thread"
FOR_ARM = "aarch64-linux-gnu-gcc", "-std=c11", "-O2", "-static"


def server(folder, recipe):
    return build(folder / f"server-{recipe[0]}", SERVER, *recipe)


def bits(results):
    return [(name, x.dtype, x.shape, x.tobytes()) for name, x in results.items()]


def agreed(in_python, in_c):
    """The results of both calls. If they fail, it must be in the same words, and C's error is raised."""
    try:
        expected = in_python()
    except farm.FarmError as refusal:
        try:
            in_c()
        except CError as error:
            assert str(error) == str(refusal)
            raise
        raise AssertionError(f"only Python refuses: {refusal}") from None
    return expected, in_c()


class Twins:
    """Two programs, or two sessions."""

    def __init__(self, python, c):
        self.python, self.c = python, c

    @staticmethod
    def load(runtime, path, threads=2, seed=None):
        python, c = agreed(
            lambda: farm.load(path, threads, seed=seed), lambda: runtime.load(path, threads, seed)
        )
        assert (c.inputs, c.outputs, c.target) == (python.inputs, python.outputs, python.target)
        return Twins(python, c)

    def _both(self, method, *arguments):
        return agreed(
            lambda: getattr(self.python, method)(*arguments), lambda: getattr(self.c, method)(*arguments)
        )

    def run(self, feeds):
        copies = {name: x.copy() for name, x in feeds.items()}  # which Python may assign to
        expected, found = agreed(lambda: self.python.run(copies), lambda: self.c.run(feeds))
        assert bits(found) == bits(expected)
        return found

    def session(self):
        return Twins(*self._both("session"))

    def copy(self):
        return Twins(*self._both("copy"))

    def reset(self):
        self._both("reset")

    def truncate(self, length):
        self._both("truncate", length)

    @property
    def length(self):
        assert self.c.length == self.python.length
        return self.python.length
