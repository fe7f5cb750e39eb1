"""Logs: one JSON object a line, so that a caller's text can never pass for an entry of its own."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            **{
                name: value
                for name, value in vars(record).items()
                if name not in _STANDARD_FIELDS and value is not None
            },
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Where and what kind, but not the exception's text, which may quote tensor data.
            entry |= {"exception": type(error).__qualname__, "traceback": traceback.format_tb(error.__traceback__)}
        return json.dumps(entry, default=str)


def configuration(level: str) -> dict[str, Any]:
    """For `logging.config.dictConfig`."""
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"tensorops": {"level": level.upper()}, "uvicorn": {"level": level.upper()}},
    }
