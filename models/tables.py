"""The schema. To change it, add a migration and raise `REVISION`.

Hashed JSON is stored as bytes, since JSON columns respell it. Times are Unix seconds on the database's clock.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import xxhash
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

REVISION = "0002"
metadata = MetaData()


def checksummed_columns(table: Table) -> list[Column[Any]]:
    return [table.c[name] for name in table.c.seal.info["covers"]]


def row_checksum(table: Table, row: Mapping[str, object]) -> str:
    """A checksum that ties a row's contents to its key, since a damaged index may lead to another row."""
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([row.get(name) for name in _covered(table)]))


@cache
def _covered(table: Table) -> list[str]:
    return [column.name for column in checksummed_columns(table)]


def _checksum_column(*covered: str) -> Column[str]:
    """The column that holds a row's checksum of these columns.

    The list is part of the stored format, and does not follow the primary key: if it changed, every stored
    row would count as damaged, and be deleted. A migration that changes it must compute the checksums again.
    """

    def of_new_row(context: Any) -> str:
        return row_checksum(context.current_column.table, context.get_current_parameters())

    return Column("seal", Text, nullable=False, default=of_new_row, info={"covers": covered})


# Submitted graphs, and the scopes that they were split into.
graphs = Table(
    "graphs",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("document", LargeBinary, nullable=False),
)

# A stored plan names scopes, so it outlives a change to the expanders.
plans = Table(
    "plans",
    metadata,
    Column("graph", Text, primary_key=True),
    Column("one_scope", Boolean, primary_key=True),
    Column("planner", Text, primary_key=True),
    _checksum_column("graph", "one_scope", "planner", "plan"),
    Column("plan", LargeBinary, nullable=False),
)

# The scopes that a graph's plans name. Their documents are kept for as long as it has a plan.
graph_scopes = Table(
    "graph_scopes",
    metadata,
    Column("graph", Text, primary_key=True),
    Column("scope", Text, primary_key=True),
    Index("graph_scopes_by_scope", "scope"),
)

scopes = Table(
    "scopes",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("expander", Text, primary_key=True),
    Column("kernel", Text, nullable=False),
    _checksum_column("scope", "expander", "kernel", "binding"),
    Column("binding", LargeBinary, nullable=False),
    Index("scopes_by_kernel", "kernel"),
)

kernels = Table(
    "kernels",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("family", Text, nullable=False),  # see `cache/summaries.py`
    Column("summary", Text, nullable=False),
    Column("document", LargeBinary, nullable=False),
    Index("kernels_by_family", "family", "hash"),
)

kernel_ops = Table(
    "kernel_ops",
    metadata,
    Column("op", Text, primary_key=True),
    Column("kernel", Text, ForeignKey("kernels.hash", ondelete="CASCADE"), primary_key=True),
    Index("kernel_ops_by_kernel", "kernel"),
    sqlite_with_rowid=False,
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("kernel", Text, primary_key=True),
    Column("target", Text, primary_key=True),
    Column("compiler", Text, primary_key=True),
    Column("schedule", Text, primary_key=True),  # empty for the one that the compiler chooses
    Column("digest", Text, nullable=False),
    _checksum_column("kernel", "target", "compiler", "schedule", "digest", "passed", "fault"),
    Column("passed", Boolean),  # null until it is verified
    Column("fault", Text),  # what a failed verification found, or why none can be made
    Column("builder", Text, nullable=False),
    Column("build_seconds", Double, nullable=False),
    Column("built_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("size", Integer, nullable=False),
    Column("code", LargeBinary, nullable=False),  # last, so that SQLite reads the others without it
    Index("artifacts_by_use", "used_at", "kernel"),
    Index("artifacts_by_builder", "builder"),
    Index("artifacts_by_digest", "digest"),
)

# The search for a kernel's best schedule on one CPU model. It outlives the compiler that it was made with.
schedules = Table(
    "schedules",
    metadata,
    Column("cpu", Text, primary_key=True),
    Column("kernel", Text, primary_key=True),
    Column("target", Text, primary_key=True),
    Column("schedule", Text, nullable=False),  # empty while nothing has beaten the default
    Column("compiler", Text, primary_key=True),  # that the rest was measured with
    Column("seconds", Double, nullable=False),
    Column("default_seconds", Double, nullable=False),
    Column("spent", Double, nullable=False),  # seconds of search
    Column("exhausted", Boolean, nullable=False),
    Column("family", Text, nullable=False),  # the kernel's structure
    Column("sizes", JSON, nullable=False),
    _checksum_column("cpu", "kernel", "target", "compiler", "schedule", "progress"),
    Column("progress", LargeBinary, nullable=False),  # what the tuner resumes from
    Column("saved_at", Double, nullable=False),
    Index("schedules_by_family", "family", "cpu", "target"),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("verify", Boolean, nullable=False),
    Column("cpu", Text, nullable=False),  # the CPU model that it is for: read it with `batches.cpu_of`
    Column("tune_seconds", Double, nullable=False),  # its budget for tuning, which may be 0
    Column("untuned", JSON(none_as_null=True)),  # why some of that could not be spent
    Column("planner", Text, nullable=False),
    Column("expander", Text, nullable=False),
    Column("compiler", Text, nullable=False),
    Column("abi", Integer, nullable=False),  # the version of its artifacts' calling convention
    Column("owner", Text),  # the name of the token that submitted it
    Column("driver", Text),  # the worker that advances it, where no scheduler does
    Column("scheduler", Text),  # the one that leads it, for as long as that one's lease lasts
    Column("tries", Integer, nullable=False),  # takeovers and failures since it last advanced
    Column("error", JSON(none_as_null=True)),  # the last of those failures
    # Running totals, so that following a batch costs the same whatever its size.
    Column("entries", Integer, nullable=False),
    Column("ok", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("jobs", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("cancelled_at", Double),  # a cancelled batch has finished too
    Column("released_at", Double),  # when a client had collected its result
    Column("inputs", Integer),  # its entries' distinct names; null before schema 0002
    Column("stopped_at", Double),  # when its driver was last seen, if that has gone
    Index("batches_by_age", "created_at", "id"),
    Index("batches_by_end", "finished_at"),
)

accounts = Table(
    "accounts",
    metadata,
    Column("batch", Text, ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("counts", JSON, nullable=False),
    Column("built", JSON, nullable=False),  # pairs of kernel and target
)

# One graph of a batch, for one target. An input that could not be read is a failed entry with no graph.
entries = Table(
    "entries",
    metadata,
    Column("batch", Text, ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("dims", JSON, nullable=False),
    Column("graph", Text, nullable=False),
    Column("one_scope", Boolean, nullable=False),
    Column("target", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("error", JSON(none_as_null=True)),
    # It is resolved again once at most so many of its jobs are unfinished.
    Column("max_unfinished", Integer, nullable=False, server_default="0"),
    Index("entries_by_state", "batch", "state", "position"),
    Index("entries_by_graph", "graph"),
)

_JobId = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only INTEGER keys

jobs = Table(
    "jobs",
    metadata,
    Column("id", _JobId, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("schedule", Text, nullable=False),
    Column("cpu", Text, nullable=False),
    Column("allowance", Double),  # a tune job ends once its kernel has had so many seconds of search
    Column("queue", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("batch", Text, nullable=False),  # the one that caused it
    Column("attempts", Integer, nullable=False),
    Column("worker", Text),
    Column("error", JSON(none_as_null=True)),
    Column("queued_at", Double, nullable=False),
    Column("sent_at", Double),  # when a message last told the workers of it
    Column("started_at", Double),
    Column("ended_at", Double),
    UniqueConstraint("subject", "kind", "fingerprint", "target", "schedule", "cpu", name="jobs_by_product"),
    Index("jobs_by_state", "state", "id"),
    Index("jobs_by_batch", "batch", "id"),
)

# The jobs that an entry waits for, or has waited for. Tune jobs belong to no entry, and have position -1.
needs = Table(
    "needs",
    metadata,
    Column("batch", Text, ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("job", _JobId, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Index("needs_by_job", "job", "batch", "position"),  # covering, or SQLite scans the batch for each job
)

# A process that runs jobs or advances batches. One lease covers all that it holds.
workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("queues", JSON, nullable=False),  # their names hold its fingerprints
    Column("targets", JSON, nullable=False),  # those that it can run
    Column("cpu", Text, nullable=False),
    Column("heartbeat_at", Double, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("trouble", Text),  # what keeps a scheduler from its work
)

evictions = Table(
    "evictions",
    metadata,
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("mark", BigInteger, nullable=False),  # see `evictions.py`
)

counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("labels", Text, primary_key=True),  # their values, with tabs between
    Column("writer", Integer, primary_key=True),
    Column("value", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    UniqueConstraint("digest", name="tokens_by_digest"),
)
