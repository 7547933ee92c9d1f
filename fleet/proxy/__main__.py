"""`python -m fleet.proxy FD`, as the supervisor starts it."""

import contextlib
import os
import signal

import zmq

from fleet.proxy.server import Proxy
from ipc.child import Child, Drain, Ready
from ipc.generation.messages import PROXY_SOCKET
from ipc.settings.generation import ProxySettings


def main() -> None:
    child = Child(ProxySettings)
    path = child.run_dir.socket_path(PROXY_SOCKET)
    try:
        proxy = Proxy(child.run_dir.zmq_endpoint(PROXY_SOCKET), child.settings)
    except (zmq.ZMQError, ValueError) as error:
        child.cannot_boot(f"cannot listen on {child.settings.listen or path}: {error}")
    bound_socket = os.stat(path)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    proxy.watch(child.fileno())
    child.send(Ready())
    # Stop at once on `Drain`. The proxy holds no request state, and running streams resume through its successor.
    stopping = any(isinstance(message, Drain) for message in child.receive())
    while not stopping and not signals:
        timeout = child.beat()
        if child.fileno() in proxy.poll(timeout):
            stopping = any(isinstance(message, Drain) for message in child.receive())
    proxy.close()
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(bound_socket, os.stat(path)):  # A successor may have bound the path.
            os.unlink(path)


if __name__ == "__main__":
    main()
