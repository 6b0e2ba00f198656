"""A GPU program's kernels, queued on their stream, so that the GPU's own clock can time them."""

from contextlib import contextmanager

from farm.runtime.cuda.device import device


@contextmanager
def replaying(program):
    """A stream's handle, and a function that queues on it the launches of the program's only run so far.

    That run left its inputs on the GPU. The program must have no control flow.
    """
    [(machine, _)] = program._idle
    workspace = machine.workspace

    def replay():
        for launches in workspace._prepared.values():
            launches.enqueue()

    with device().current(), workspace._stream.finishing():
        yield int(workspace._stream.handle), replay
