"""lmdeploy's logger, which is the only place where it says why it exits or why its loop died."""

from __future__ import annotations

import logging
import os
import re

from profile_generation.protocol.failures import describe


class ErrorLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self._first_exception = self._last_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        if isinstance(error, Exception):  # later ones are its consequences
            self._first_exception = self._first_exception or describe(error)
        self._last_message = " ".join(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage()).split())[:500]

    def reason(self) -> str:
        said = self._first_exception or self._last_message
        return f"{said} (more in engine.log)" if said else "the reason is in engine.log"


def watch_log() -> ErrorLog:
    """Start collecting the errors that lmdeploy logs, and apply --log-level."""
    from lmdeploy.utils import get_logger

    level = os.environ.get("PROFILE_GENERATION_LOG_LEVEL", "ERROR")
    logger, errors = get_logger("lmdeploy"), ErrorLog()
    logger.setLevel(level)
    logger.addHandler(errors)
    return errors
