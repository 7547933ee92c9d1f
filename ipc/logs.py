"""One log format for every process."""

import logging
from typing import Annotated, Literal

from msgspec import Meta, Struct


class LogSettings(Struct, frozen=True, kw_only=True):
    level: Annotated[Literal["debug", "info", "warning", "error"], Meta(description="The least level logged.")] = "info"
    format: Annotated[Literal["text", "json"], Meta(description="One line of text, or one JSON object.")] = "text"
    access: Annotated[bool, Meta(description="Log a line per request, with no prompt or key.")] = False


def configure_logging(settings: LogSettings, process: str) -> None:
    """Structured values go in `extra={"fields": {...}}`."""
    logging.basicConfig(level=settings.level.upper(), format=f"%(asctime)s %(levelname)s {process}: %(message)s")
