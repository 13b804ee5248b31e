"""Formats log records as JSON Lines, without message content or secrets."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, override

from sendbook.logs import describe_error_safely, get_safe_message, is_trusted


class JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "at": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": get_safe_message(record),
            **(getattr(record, "log_fields", {}) if is_trusted(record) else {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            entry["error"], entry["stack"] = describe_error_safely(error)
        return json.dumps(entry)


def configure_json_logging(level: str) -> None:
    """Log to standard error. `level` applies to Sendbook's loggers, and other libraries log from WARNING up."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("sendbook").setLevel(level.upper())
