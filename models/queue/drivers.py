"""Where there is no scheduler, a batch is advanced by one local process: its driver."""

from __future__ import annotations

from sqlalchemy import Connection, exists

from farm.models.tables import batches, workers


def adopt(db: Connection, batch: str, worker: str) -> None:
    """Become the driver of an unfinished batch, unless it has a living one."""
    driven = exists().where(workers.c.id == batches.c.driver)
    orphan = batches.update().where(batches.c.id == batch, batches.c.finished_at.is_(None), ~driven)
    db.execute(orphan.values(driver=worker, stopped_at=None))
