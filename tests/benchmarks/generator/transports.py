"""KV bytes per second from another process, over each transport, and by a plain copy within this one.

Each way ends with the pages in new memory, where a generator's prefix cache would keep them.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from queue import SimpleQueue

import numpy as np

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv import endpoints
from fleet.generator.kv.connection import KvConnection
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.messages import Pull
from fleet.generator.kv.protocol import PageSender, make_pull, receive_pages
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings, TransportName

# The default model's geometry.
_IDENTITY = KvIdentity(model="", weights="", engine="", kv_format="", kv_bytes_per_token=46_080)
_TOKENS = 4096
_TIMEOUT = 30
_PEER = "prefill-0"


def _pages() -> list[KvBytes]:
    return [np.full(_IDENTITY.page_bytes, 1, np.uint8) for _ in range(_TOKENS // _IDENTITY.page_tokens)]


def bytes_per_second(rounds: int) -> list[dict[str, float]]:
    pages = _pages()
    with _sender("shm") as shm, _sender("tcp") as tcp:
        ways = {"copy": lambda: [page.copy() for page in pages], "shm": shm, "tcp": tcp}
        return [{name: _rate(way) for name, way in ways.items()} for _ in range(rounds)]


def _rate(way: Callable[[], list[KvBytes]]) -> float:
    began = time.monotonic()
    pages = way()
    return sum(page.size for page in pages) / (time.monotonic() - began)


@contextmanager
def _sender(name: TransportName) -> Iterator[Callable[[], list[KvBytes]]]:
    def pull() -> list[KvBytes]:
        transport = endpoints.transport_to(KvTransferSettings(transport=name), RunDir(directory), _PEER, "")
        pages: list[KvBytes] = []
        with closing(KvConnection(transport.dial(_TIMEOUT), _TIMEOUT)) as connection:
            transport.authenticate(connection, dialled=True)
            receive_pages(connection, transport, make_pull(_IDENTITY, (0, 0), 0, 0, _TOKENS), pages.append)
        return pages

    with (
        tempfile.TemporaryDirectory(prefix="fleet-bench-") as directory,
        subprocess.Popen([sys.executable, "-m", __name__, name, directory], stdout=subprocess.PIPE) as process,
    ):
        try:
            assert process.stdout
            process.stdout.readline()
            yield pull
        finally:
            process.kill()


def _serve(name: TransportName, directory: str) -> None:
    ((listener, transport),) = endpoints.listen(KvTransferSettings(transport=name), RunDir(directory), _PEER, 0).items()
    listener.settimeout(_TIMEOUT)
    pages = [Page(data) for data in _pages()]
    print("listening", flush=True)
    while True:
        queue: SimpleQueue[Page] = SimpleQueue()
        for page in pages:
            queue.put(page)
        with closing(KvConnection(listener.accept()[0], _TIMEOUT)) as connection:
            transport.authenticate(connection, dialled=False)
            PageSender(connection, transport, connection.receive(Pull)).send_pages(queue)


if __name__ == "__main__":
    _serve("shm" if sys.argv[1] == "shm" else "tcp", sys.argv[2])
