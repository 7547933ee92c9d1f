import contextlib
import os
import random
import re

import pytest

from fleet.supervisor.system import log_files
from fleet.supervisor.system.log_files import LogFiles
from ipc.log_files import LogReader
from tests.support.fleet import wait_until


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 1000)
    monkeypatch.setattr(log_files, "TOTAL_BYTES", 3000)
    monkeypatch.setattr(log_files, "_BATCH_SECONDS", 0)
    files = LogFiles(str(tmp_path))
    write(files, "first", "hello")
    return files


def write(files, name, *lines):
    for line in lines:
        files.append(name, f"{line}\n")
    files.flush(10)


def reader_of(files, *names):
    return contextlib.closing(LogReader(str(files.directory), names))


def kept(files, *names):
    with reader_of(files, *names) as reader:
        return reader.read()


def test_a_follower_gets_each_line_once_and_the_files_stay_bounded(files):
    chance = random.Random(1)
    written, followed = [], []
    with reader_of(files, "a") as reader:
        for _ in range(60):
            for _ in range(chance.randrange(3)):
                batch = [f"{len(written) + index:049}" for index in range(chance.randrange(1, 12))]
                write(files, "a", *batch)
                written += batch
            followed += reader.read()
    assert followed == written
    assert {path.name for path in files.directory.glob("a.*")} == {"a.log", "a.log.1"}
    assert all(path.stat().st_size <= 1000 and not path.stat().st_mode & 0o77 for path in files.directory.iterdir())
    last = kept(files, "a")
    assert len(last) >= 20 and last == written[-len(last) :]


def test_a_half_written_line_waits_for_its_end(files):
    with reader_of(files, "first") as reader, (files.directory / "first.log").open("ab", buffering=0) as file:
        file.write(b"wor")
        assert reader.read() == ["hello"]
        file.write(b"ld\n")
        assert reader.read() == ["world"]


@pytest.mark.parametrize("last", [0, 1, 2, 3, 9])
def test_the_last_lines_span_a_rotation(files, last):
    lines = [letter * 400 for letter in "abc"]
    write(files, "a", *lines[:2])
    write(files, "a", lines[2])
    with reader_of(files, "a") as reader:
        assert reader.read(last) == lines[max(0, 3 - last) :]
        assert reader.read() == []


def test_several_logs_are_merged_by_time(files):
    lines = [f"2026-01-01T00:00:0{second}.000Z text" for second in range(4)]
    write(files, "a", lines[0], lines[3])
    write(files, "b", lines[1], lines[2])
    assert kept(files, "a", "b", "never-ran") == lines


def test_the_longest_silent_logs_make_room(files):
    for name in "abcad":
        write(files, name, "x" * 699)
    assert files.names == ["c", "a", "d"]
    assert {path.name for path in files.directory.iterdir()} == {"a.log", "a.log.1", "c.log", "d.log"}


def test_a_second_fleet_in_the_state_directory_has_its_own_logs(files, tmp_path):
    second = LogFiles(str(tmp_path))
    write(second, "first", "from the second")
    assert (kept(files, "first"), kept(second, "first")) == (["hello"], ["from the second"])


def test_a_full_disk_is_reported_once_and_its_losses_are_counted(files, caplog):
    path = files.directory / "a.log"
    path.symlink_to("/dev/full")
    write(files, "a", "one", "two")
    write(files, "first", "fits")
    write(files, "a", "three")
    assert "No space left" in files.problem and caplog.messages == [files.problem]
    path.unlink()
    write(files, "a", "four")
    notice, line = kept(files, "a")
    assert "3 lines of this log were dropped" in notice and line == "four" and not files.problem


def test_a_stuck_disk_holds_up_no_writer_and_the_last_lines_are_kept(files):
    path = files.directory / "stuck.log"
    os.mkfifo(path)  # Opening it blocks until it has a reader.
    files.append("stuck", "one\n")
    wait_until(lambda: files._is_writing, interval=0.001)
    for number in range(1000):
        files.append("a", f"{number:09}\n")
    assert path.read_text() == "one\n"
    files.flush(10)
    notice, *lines = kept(files, "a")
    assert re.search(r"\b900 lines", notice) and lines == [f"{number:09}" for number in range(900, 1000)]
