import asyncio
from unittest.mock import Mock, call

from frontends.http.writes import SMALL_BYTES, WriteBatch


def transport():
    return Mock(is_closing=Mock(return_value=False))


async def test_a_turns_small_writes_leave_together_at_its_end():
    batch, first, second, closed = WriteBatch(), transport(), transport(), transport()
    for each, data in (first, b"a"), (second, b"b"), (closed, b"c"), (first, b"d"):
        batch.write(each, data)
    closed.is_closing.return_value = True
    assert not first.write.called
    await asyncio.sleep(0)
    assert [each.write.call_args_list for each in (first, second, closed)] == [[call(b"ad")], [call(b"b")], []]


async def test_a_large_write_goes_at_once_and_in_order_so_that_back_pressure_is_not_late():
    batch, client = WriteBatch(), transport()
    batch.write(client, b"a")
    batch.write(client, b"b" * SMALL_BYTES)
    assert client.write.call_args_list == [call(b"a" + b"b" * SMALL_BYTES)]


async def test_a_long_turn_does_not_hold_the_first_write_until_its_end():
    batch, clients = WriteBatch(), [transport() for _ in range(100)]
    for client in clients:
        batch.write(client, b"a")
    assert clients[0].write.called
    await asyncio.sleep(0)
    assert [client.write.call_count for client in clients] == [1] * 100
