import os
import subprocess
import sys

from ipc.child_output import MAX_BACKLOG_BYTES, NonBlockingWriter
from ipc.logs import parse_record


def test_lines_that_nothing_reads_are_kept_in_order_up_to_a_bound_and_the_rest_are_counted():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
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


def test_lines_that_are_still_unwritten_at_the_end_are_counted():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    dropped = []
    writer = NonBlockingWriter(write_end, dropped.append)
    writer.write(b"a line\n" * 50_000)
    writer.finish(0)
    assert os.read(read_end, 2**20).count(b"\n") + sum(dropped) == 50_000
    os.close(read_end)
    os.close(write_end)


def output_of(script):
    start = """
import os, subprocess
from ipc.child_output import *
from ipc.counters import Counters, create_memory
take_over_output(Counters(create_memory(), 0), "generator")
"""
    command = [sys.executable, "-c", start + script]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=60, check=True).stdout


def test_a_program_that_an_engine_runs_as_it_loads_can_write_more_than_the_pipe_holds():
    assert output_of("subprocess.run(['head', '-c', '5000000', '/dev/zero'], check=True)") == bytes(5_000_000)


def test_a_process_and_its_fork_each_write_their_own_backlog_before_a_sudden_exit():
    script = """
stop_output_from_blocking()
print("p" * 500_000)
if pid := os.fork():
    os.waitpid(pid, 0)
else:
    print("f" * 500_000)
finish_output()
os._exit(0)
"""
    output = output_of("import warnings; warnings.simplefilter('ignore')" + script)
    assert (output.count(b"p"), output.count(b"f")) == (500_000, 500_000)
