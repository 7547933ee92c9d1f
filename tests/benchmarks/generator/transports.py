"""KV bytes per second from another process, over each transport, and by a plain copy within this one.

Each way ends with the pages in new memory, where a generator's prefix cache would keep them.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import msgspec
import numpy as np

from fleet.generator.engine import KvBytes, Page
from fleet.generator.kv.endpoints import Endpoints, open_links
from fleet.generator.kv.identity import KvIdentity
from fleet.generator.kv.libraries import LIBRARIES
from fleet.generator.kv.messages import Pull
from fleet.generator.kv.protocol import PageSender, make_pull, receive_pages
from fleet.generator.kv.transport import accept, connect
from ipc.rundir import RunDir
from ipc.settings.generator import KvTransferSettings

# The default model's geometry.
_IDENTITY = KvIdentity(model="", weights="", engine="", kv_format="", kv_bytes_per_token=46_080)
_TOKENS = 4096
_TIMEOUT = 180  # The senders start one after another, and each waits for the first pull.
_PEER = "prefill-0"


def _pages() -> list[KvBytes]:
    return [np.full(_IDENTITY.page_bytes, 1, np.uint8) for _ in range(_TOKENS // _IDENTITY.page_tokens)]


def bytes_per_second(names: Sequence[str], rounds: int) -> list[dict[str, float]]:
    pages = _pages()
    with ExitStack() as stack:
        ways: dict[str, Callable[[], list[Page]]] = {"copy": lambda: [Page(page.copy()) for page in pages]}
        ways |= {name: stack.enter_context(_sender(name)) for name in names}
        return [{name: _rate(way) for name, way in ways.items()} for _ in range(rounds)]


def _rate(way: Callable[[], list[Page]]) -> float:
    began = time.monotonic()
    pages = way()
    return sum(page.size for page in pages) / (time.monotonic() - began)


def _endpoints(name: str, directory: str) -> Endpoints:
    settings = msgspec.convert({"transport": name}, KvTransferSettings)
    links = open_links(settings, _IDENTITY.page_bytes) if name in LIBRARIES else None
    return Endpoints(settings, RunDir(directory), links)


@contextmanager
def _sender(name: str) -> Iterator[Callable[[], list[Page]]]:
    def pull() -> list[Page]:
        transport = endpoints.transport_to(_PEER, "")
        pages: list[Page] = []
        with closing(connect(transport, _TIMEOUT)) as connection:
            receive_pages(connection, transport, make_pull(_IDENTITY, (0, 0), 0, 0, _TOKENS), pages.append)
        return pages

    with (
        tempfile.TemporaryDirectory(prefix="fleet-bench-") as directory,
        subprocess.Popen([sys.executable, "-m", __name__, name, directory], stdout=subprocess.PIPE) as process,
    ):
        try:
            assert process.stdout
            process.stdout.readline()
            with closing(_endpoints(name, directory)) as endpoints:
                yield pull
        finally:
            process.kill()


def _serve(name: str, directory: str) -> None:
    ((listener, transport),) = _endpoints(name, directory).listen(_PEER, 0).items()
    listener.settimeout(_TIMEOUT)
    pages = [Page(data) for data in _pages()]
    print("listening", flush=True)
    while True:
        queue: SimpleQueue[Page] = SimpleQueue()
        for page in pages:
            queue.put(page)
        with closing(accept(transport, listener.accept()[0], _TIMEOUT)) as connection:
            PageSender(connection, transport, connection.receive(Pull)).send_pages(queue)


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2])
