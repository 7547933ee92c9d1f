"""One log for every process. Children pass records to the supervisor, which alone formats and writes them."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ipc import shortage

Style = Literal["text", "json", "journal"]

SUPERVISOR = "supervisor"  # its name among the processes
# Starts a line of a child's output that holds a `LogEntry`. Any other line is stray output, such as a crash's.
RECORD_MARK = b"\x1e"
_MAX_MESSAGE = 8000
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class LogSettings(Struct, frozen=True, kw_only=True):
    """The `log` section."""

    level: Annotated[Literal["debug", "info", "warning", "error"], Meta(description="The least level logged.")] = "info"
    format: Annotated[
        Literal["text", "json"],
        Meta(description="A line of text per record, or a JSON object. Under systemd, text suits the journal."),
    ] = "text"
    access: Annotated[bool, Meta(description="Log a line per request, with no prompt or key.")] = False


class LogEntry(Struct, array_like=True):
    """One log line, before it is formatted."""

    level: str
    message: str
    fields: dict[str, Any] = {}
    traceback: str = ""


def style_of(settings: LogSettings) -> Style:
    """systemd names the journal's stream in `$JOURNAL_STREAM`, which a redirected process may have inherited."""
    stream = os.fstat(2)
    if settings.format == "text" and os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        return "journal"
    return settings.format


def printable(text: str) -> str:
    """Escapes whatever could start a forged line or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def render(record: LogEntry, process: str, style: Style, now: float) -> str:
    stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03d}Z"
    if style == "json":
        line = {"time": stamp, "level": record.level, "process": process, "message": record.message}
        extra = {**record.fields, "traceback": record.traceback} if record.traceback else record.fields
        return json.dumps(line | {key: value for key, value in extra.items() if key not in line}) + "\n"
    head = f"<{_PRIORITIES.get(record.level, 6)}>" if style == "journal" else f"{stamp} {record.level.upper():<7} "
    fields = "".join(f" {key}={_field(value)}" for key, value in record.fields.items())
    lines = [record.message + fields, *(f"| {line}" for line in record.traceback.splitlines())]
    return "".join(f"{head}{process}: {printable(line)}\n" for line in lines)


def _field(value: Any) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./:@-]+", value) else json.dumps(value)


class _Handler(logging.Handler):
    def __init__(self, sink: Callable[[LogEntry], None]) -> None:
        super().__init__()
        self._sink = sink

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()[:_MAX_MESSAGE]
            trace = ""
            if record.exc_info and (lack := shortage.shown_by(record.exc_info[1])):
                message = f"{message.strip()}: this process is out of {lack}"  # It is no bug, so it needs no traceback.
            elif record.exc_info:
                trace = logging.Formatter().formatException(record.exc_info)
            fields = getattr(record, "fields", {})
            self._sink(LogEntry(record.levelname.lower(), message, fields, trace[-_MAX_MESSAGE:]))
        except Exception:
            self.handleError(record)


def encode_record(record: LogEntry) -> bytes:
    return RECORD_MARK + json.dumps(msgspec.structs.astuple(record), default=str).encode() + b"\n"


def _to_supervisor(record: LogEntry) -> None:
    sys.stderr.buffer.write(encode_record(record))
    sys.stderr.buffer.flush()


def parse_record(line: bytes) -> LogEntry | None:
    if line.startswith(RECORD_MARK):
        try:  # Not msgspec's decoder, which refuses the lone surrogates that a client's text can hold.
            return msgspec.convert(json.loads(line[1:]), LogEntry)
        except ValueError:
            pass
    return None


def configure_logging(settings: LogSettings, sink: Callable[[LogEntry], None] = _to_supervisor) -> None:
    """Structured values go in `extra={"fields": {...}}`."""
    logging.basicConfig(level=settings.level.upper(), handlers=[_Handler(sink)], force=True)
    logging.captureWarnings(True)
