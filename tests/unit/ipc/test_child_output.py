import os

from ipc.child_output import MAX_BACKLOG_BYTES, NonBlockingWriter
from ipc.logs import parse_record


def test_lines_that_nothing_reads_are_kept_in_order_up_to_a_bound_and_the_rest_are_counted():
    read_end, write_end = os.pipe()
    dropped = []
    writer = NonBlockingWriter(write_end, dropped.append)
    lines = [b"%d %b\n" % (number, b"x" * 5000) for number in range(1000)]  # each too long for one atomic write
    for line in lines:
        writer.write(line)
    kept = len(lines) - sum(dropped)
    assert MAX_BACKLOG_BYTES < kept * 5000 < 2 * MAX_BACKLOG_BYTES
    with open(read_end, "rb") as pipe:
        assert [pipe.readline() for _ in range(kept + 1)] == [*lines[:kept], b"\n"]
        assert parse_record(pipe.readline()).message.startswith(f"{sum(dropped)} lines were dropped")
        writer.write(b"later\n")
        assert pipe.readline() == b"later\n"
    os.close(write_end)
