"""The servers' logs: one JSON object on each line of standard error."""

from __future__ import annotations

import json
import logging
import re
import threading
from datetime import UTC, datetime

_IDS = ("batch", "jobs", "worker")  # what a call to a logger may give as `extra`
# Nothing of ours logs a token or a password, but a library's message or a user's text may quote one.
_SECRET = re.compile(r"farm_[\w-]{40,}|(?<=://)[^\s/@:]*:[^\s/@]*(?=@)|(?<=password=)[^\s&]+")


class JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        fields |= {name: getattr(record, name) for name in _IDS if hasattr(record, name)}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        # In ASCII, so that nobody's text can end the line or steer a terminal.
        return json.dumps({name: _without_secrets(value) for name, value in fields.items()}, default=str)


def _without_secrets(value: object) -> object:
    return _SECRET.sub("***", value) if isinstance(value, str) else value


def log_as(role: str) -> None:
    """Send all later logs, including libraries' warnings and errors, to standard error as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(role))
    logging.basicConfig(handlers=[handler])
    logging.lastResort = handler  # the logger of Celery's pool does not propagate
    logging.getLogger("farm").setLevel(logging.INFO)
    logging.captureWarnings(True)
    threading.excepthook = _log_crash


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("a thread has crashed", exc_info=crash.exc_value)
