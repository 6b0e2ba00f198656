"""MindSpore's kernel build server. It reads lines from one pipe, and answers each on another."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from farm.client.connection import connect
from farm.client.mindspore import kernels, linker
from farm.client.mindspore.command import FOLDER_VARIABLE
from farm.errors import FarmError, contained, located, printable
from farm.ir.lazy import cached_property
from farm.protocol.messages import Farm

_SETTINGS = 3  # the lines after AKG/START: a number of workers, a timeout and a platform
_log = logging.getLogger(__name__)


class Server(ExitStack):
    def __init__(self, own_folder: Path) -> None:
        super().__init__()
        self._own_folder = self._folder = own_folder

    @cached_property
    def _farm(self) -> Farm:
        return self.enter_context(connect())

    def answers(self, lines: Iterator[str]) -> Iterator[str]:
        """Yield an answer for each line, before the next line is read."""
        for line in lines:
            yield "ACK" if line in ("AKG/START", "AKG/ATTR", "AKG/DATA", "FINISH", "") else "ERR"
            if line == "AKG/START":
                yield from ("ACK" for _ in zip(range(_SETTINGS), lines, strict=False))
            elif line == "AKG/ATTR":
                self._set_folder(json.loads(next(lines, "{}")).get("compile_cache", self._folder))
                yield "ACK"
            elif line == "AKG/DATA":
                texts: list[str] = []
                for text in lines:
                    if text == "AKG/WAIT":
                        yield str(self._build(texts))
                        break
                    texts.append(text)
                    yield "ACK"
            else:
                return

    def _set_folder(self, folder: str | Path) -> None:
        folder = Path(folder).resolve()
        if folder != self._folder and not folder.is_relative_to(self._own_folder):
            _warn(
                f"the script moved MindSpore's kernel folder to {folder}, "
                "and any library that is already there will be used in place of the farm's"
            )
        self._folder = folder

    def _build(self, texts: Sequence[str]) -> bool:
        """Build kernels and return whether all succeeded.

        Errors are reported here, as MindSpore omits them.
        """
        try:
            with contained():
                results = kernels.build(self._farm, texts)
                for kernel in results:
                    if isinstance(kernel, linker.LinkInput):
                        self._install(kernel)
            errors = [result for result in results if isinstance(result, FarmError)]
        except FarmError as error:
            errors = [error]
        for failure in errors:
            _warn(f"cannot build a kernel for MindSpore: {failure}", "error")
        return not errors

    def _install(self, kernel: linker.LinkInput) -> None:
        folder = self._folder / "akg_kernel_meta"
        with located(source=kernel.name):
            linker.install(kernel, folder)
        if not folder.is_relative_to(self._own_folder):
            # That folder outlives the run, and may next be read on another CPU.
            self.callback((folder / f"{kernel.name}.json").unlink, missing_ok=True)


def _warn(text: str, level: str = "warning") -> None:
    _log.warning("%s: farm: %s", level, "\n".join(map(printable, text.split("\n"))))


def main(reading: str, writing: str) -> None:
    os.set_inheritable(int(writing), False)  # or our workers would hide our death from MindSpore
    with (
        suppress(KeyboardInterrupt),  # Ctrl-C reaches the script too, which reports it
        os.fdopen(int(reading), encoding="utf-8", errors="replace") as requests,
        os.fdopen(int(writing), "wb", buffering=0) as replies,
        Server(Path(os.environ[FOLDER_VARIABLE]).resolve()) as server,
        suppress(BrokenPipeError),
    ):
        for answer in server.answers(line.removesuffix("\n") for line in requests):
            replies.write(f"[~]{answer}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
