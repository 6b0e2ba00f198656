"""Alembic migrations. Revisions are numbered, so that a newer database is known for one."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

_one_at_a_time = threading.Lock()  # Alembic keeps the connection in module globals


def migrate(db: Connection) -> None:
    """Upgrade to the latest revision, inside the caller's transaction and under the caller's lock."""
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _one_at_a_time:
        command.upgrade(config, "head")
