"""Telling whether FARM_HOME's database still says the same of some kernels.

This is on the path of a warm start, which takes less time in all than importing SQLAlchemy does.
"""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

_FRESH_SECONDS = 600  # so that most starts write nothing
_KERNELS = "kernel IN (SELECT value FROM json_each(:kernels))"
_ROWS = f"""
    SELECT seal, passed FROM artifacts WHERE {_KERNELS}
    UNION ALL SELECT seal, schedule FROM schedules WHERE cpu = :cpu AND {_KERNELS}
    ORDER BY 1
"""
_USE = f"""
    UPDATE artifacts SET used_at = :now
    WHERE used_at + {_FRESH_SECONDS} < :now AND digest IN (SELECT value FROM json_each(:digests))
"""


def witness(home: Path, kernels: Sequence[str], cpu: str, used: Sequence[str]) -> str | None:
    """A digest of these kernels' artifacts, verdicts and schedules, or None if it cannot be had so simply.

    The artifacts whose digests are in `used` count as used, so that gc keeps them.
    """
    path, log = home / "farm.db", home / "farm.db-wal"
    is_writable = os.access(path, os.W_OK) and os.access(home, os.W_OK)
    values = {"kernels": json.dumps(kernels), "cpu": cpu, "digests": json.dumps(used), "now": time.time()}
    with suppress(sqlite3.Error, OSError):
        if not is_writable and log.exists() and log.stat().st_size:  # which an immutable database ignores
            return None
        uri = f"{path.as_uri()}?mode={'rw' if is_writable else 'ro&immutable=1'}"
        with closing(sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)) as db:
            rows = db.execute(_ROWS, values).fetchall()
            with suppress(sqlite3.OperationalError):  # it is busy or read-only
                db.execute("PRAGMA synchronous = NORMAL").execute(_USE, values)
        return xxh3_128_hexdigest(repr(rows).encode())
    return None
