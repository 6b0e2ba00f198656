"""Running LLVM in a child process, so that its abort fails one kernel.

The child only turns IR text into code. Its parent then need not load LLVM, so the child adds little more than
the start of a Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from farm.compiler.codegen import llvm
from farm.workers.children import Child, Pool, Task

_children = Pool(partial(Child, preload=llvm.binding))


@contextmanager
def isolated() -> Iterator[None]:
    """Run this block's calls to LLVM in a child."""
    with _children.borrowed() as child:
        token = llvm.translator.set(partial(child.call, Task("LLVM"), llvm.run_llvm))
        try:
            yield
        finally:
            llvm.translator.reset(token)
