import asyncio
import json
import os

import pytest

from fleet.supervisor.system.output import OutputPipe
from fleet.supervisor.system.probes import access_line_pattern
from ipc.logs import RECORD_MARK, LogEntry, render
from tests.support.fake_processes import engine

HOSTILE = "a\n<0>forged\r\x1b[2J\u2028\udc80"


def test_no_text_can_forge_a_log_line():
    record = LogEntry("warning", HOSTILE, {"request_id": HOSTILE, "level": "x", "status": 200})
    for style in ("text", "json", "journal"):
        line = render(record, "frontend-0", style, 0)
        assert len(line.splitlines()) == 1 and "\x1b" not in line
    assert json.loads(render(record, "frontend-0", "json", 0.5)) == {
        "time": "1970-01-01T00:00:00.500Z",
        "level": "warning",
        "process": "frontend-0",
        "message": HOSTILE,
        "request_id": HOSTILE,
        "status": 200,
    }


def test_every_line_of_a_traceback_has_its_priority():
    record = LogEntry("error", "failed", {"pid": 7}, "Traceback\nValueError")
    assert (
        render(record, "proxy", "journal", 0)
        == "<3>proxy: failed pid=7\n<3>proxy: | Traceback\n<3>proxy: | ValueError\n"
    )


def through_a_pipe(data, ours):
    async def run():
        records = []
        pipe = OutputPipe(records.append, ours=ours)
        os.write(pipe.write_end, data)
        os.close(pipe.write_end)
        return records, pipe.finish()

    return asyncio.run(run())


def test_a_childs_output_is_split_cleaned_and_its_tail_bounded():
    data = b"line\n" * 100 + b"10%\r100%\r\n\x1b[31mred\x1b[0m\n\xff\n" + b"x" * 5000
    records, tail = through_a_pipe(data, ours=False)
    assert len(records) == 104 and len(tail) == 20
    assert tail[-4:] == ("100%", "red", "\ufffd", "x" * 400)


def test_only_our_own_children_send_records():
    line = RECORD_MARK + b'["error", "boom", {"a": 1}, ""]\n'
    assert through_a_pipe(line, ours=True)[0] == [LogEntry("error", "boom", {"a": 1})]
    assert through_a_pipe(line, ours=False)[0][0].level == "info"


@pytest.mark.parametrize(
    "line",
    [
        'INFO:     127.0.0.1:5 - "GET {} HTTP/1.1" 200 OK',
        "0.01.712.225 I srv  log_server_r: done request: GET {} 127.0.0.1 200",
        '[GIN] 2026/01/01 - 00:00:00 | 200 | 30µs | 127.0.0.1 | GET      "{}"',
        'request | status=200 method="GET" path="{}" params=',
        '{{"method": "GET", "path": "{}", "status": 200}}',
    ],
)
def test_only_the_access_lines_of_probes_are_ignored(line):
    ignored = access_line_pattern(engine(0).command.probe)
    assert all(ignored.search(line.format(path)) for path in ("/", "/health", "/slots", "/v1/models", "/api/version"))
    assert all(ignored.search(line.format(path)) for path in ("/metrics", "/v1/loads?include=core", "/props"))
    assert not any(ignored.search(line.format(path)) for path in ("/healthy", "/v1/models/a", "/v1/responses/1"))
