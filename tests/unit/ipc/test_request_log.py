import mmap
import os

import pytest

from ipc import metrics
from ipc.counters import SHARDS, CounterReader, Counters, create_memory
from ipc.request_log import OPEN_SLOTS, RING_CELLS, RequestLogReader, RequestLogWriter, RequestRecord


@pytest.fixture
def memory():
    descriptor = create_memory()
    yield descriptor
    os.close(descriptor)


def test_a_flood_of_refusals_pushes_out_only_refusals_and_leaves_the_counters_alone(memory):
    Counters(memory, SHARDS - 1).add(metrics.EJECTIONS)
    writer = RequestLogWriter(memory, 0)
    writer.add(RequestRecord(1, status=200))
    writer.add(RequestRecord(2, status=500))
    for number in range(10, 10 + 3 * RING_CELLS):
        writer.add(RequestRecord(number, status=404))
    RequestLogWriter(memory, 0).add(RequestRecord(3, status=502))  # a successor
    kept = {record.id for record in RequestLogReader(memory).records()}
    assert kept == {1, 2, 3, *range(10 + 2 * RING_CELLS, 10 + 3 * RING_CELLS)}
    assert CounterReader(memory).read([]) == {(metrics.EJECTIONS.name, ()): [1]}


def test_long_texts_are_cut_to_fit_and_the_clients_id_is_not(memory):
    long = "🙂" * 3000
    RequestLogWriter(memory, 63).add(RequestRecord(1, "\ufffd" * 200, long, long, long, long, 500, "timeout", long))
    (record,) = RequestLogReader(memory).failures()
    assert record.client_id == "\ufffd" * 200
    assert record.message.startswith("🙂") and record.message.endswith("…")


def test_a_record_that_is_half_written_is_skipped(memory):
    counters_size = os.fstat(memory).st_size
    writer = RequestLogWriter(memory, 0)
    writer.add(RequestRecord(1, status=500, message="the first"))
    writer.add(RequestRecord(2, status=500, message="the second"))
    start = os.lseek(memory, counters_size, os.SEEK_DATA)
    with mmap.mmap(memory, 2**21, offset=start) as raw:
        raw[raw.find(b"the first")] = ord("x")
    assert [record.id for record in RequestLogReader(memory).failures()] == [2]


def test_the_open_requests_of_a_dead_writer_are_lost_once_even_if_it_has_a_successor(memory, monkeypatch):
    reader = RequestLogReader(memory)
    monkeypatch.setattr(os, "getpid", lambda: 100)
    dead = RequestLogWriter(memory, 5)
    slots = [dead.open(number) for number in (1, 2, 3)]
    dead.describe(slots[0], RequestRecord(1, model="m"))
    dead.describe(slots[1], RequestRecord(2, model="ended"))
    dead.close(slots[1])
    dead.open(4)
    dead.close(slots[2])
    assert reader.take_lost(lambda pid: True) == []

    monkeypatch.setattr(os, "getpid", lambda: 200)
    successor = RequestLogWriter(memory, 5)
    for number in 5, 6, 7:
        successor.open(number)
    assert reader.take_lost(lambda pid: pid == 200) == [RequestRecord(1, model="m"), RequestRecord(4)]
    assert reader.take_lost(lambda pid: pid == 200) == []
    assert reader.count_open() == 3


def test_a_full_table_leaves_further_requests_out(memory):
    writer = RequestLogWriter(memory, 0)
    reader = RequestLogReader(memory)
    slots = [writer.open(number + 1) for number in range(OPEN_SLOTS + 5)]
    assert reader.count_open() == OPEN_SLOTS - 1
    for slot in slots:
        writer.close(slot)
    writer.open(1)
    assert reader.count_open() == 1
