"""Builds `farm_runtime` from the files of `farm`, renaming their imports, so that both can be installed."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildRenamed(build_py):
    def run(self):
        if self.editable_mode:
            raise SystemExit("farm_runtime cannot be installed as editable: leave out -e")
        super().run()
        for path in Path(self.build_lib).rglob("*.py"):
            path.write_bytes(re.sub(rb"(?m)^( *from) farm\.", rb"\1 farm_runtime.", path.read_bytes()))


setup(cmdclass={"build_py": BuildRenamed})
