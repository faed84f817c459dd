"""One line of JSON on standard error for each event, from every process of the service."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("hipserve")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(level: int | str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(level)


def log(event: str, level: int = logging.INFO, cause: BaseException | None = None, **fields: Any) -> None:
    logger.log(level, event, exc_info=cause, extra={"fields": fields})
