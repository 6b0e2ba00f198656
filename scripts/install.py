"""Install whichever of the named programs are missing: Debian's if we may, else conda-forge's."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

from scripts.servers import CONDA_PREFIX, find_program

# Debian 12's docker-compose is the old Python one, which cannot read our file.
SERVERS = {"initdb": "postgresql", "redis-server": "redis-server"}
DEBIAN = SERVERS | {
    "chromium": "chromium",
    "promtool": "prometheus",
    "pgbouncer": "pgbouncer",
    "nginx": "nginx-light",
    "clang": "clang libclang-rt-dev",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
}
CONDA_FORGE = SERVERS | {"docker-compose": "docker-compose"}


def missing(programs: list[str], packages: dict[str, str]) -> list[str]:
    """The packages that would supply what cannot be found."""
    absent = (program for program in programs if program in packages and not find_program(program))
    return [package for program in absent for package in packages[program].split()]


def succeeds(*command: str) -> bool:
    print(*command, file=sys.stderr)
    return bool(shutil.which(command[0])) and subprocess.run(command).returncode == 0


def install(programs: list[str]) -> None:
    if (packages := missing(programs, DEBIAN)) and shutil.which("apt-get"):
        apt = ["sudo", "-n"] * (os.geteuid() != 0) + [
            "env",
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "-qq",
        ]
        if succeeds(*apt, "update"):
            succeeds(*apt, "install", "-y", "--no-install-recommends", *packages)
    if (packages := missing(programs, CONDA_FORGE)) and shutil.which("micromamba"):
        verb = "install" if (CONDA_PREFIX / "conda-meta").exists() else "create"
        succeeds("micromamba", verb, "-qy", "-p", str(CONDA_PREFIX), "-c", "conda-forge", *packages)
    if packages := missing(programs, DEBIAN | CONDA_FORGE):
        print("warning: neither apt-get nor micromamba could install", *packages, file=sys.stderr)


if __name__ == "__main__":
    install(sys.argv[1:])
