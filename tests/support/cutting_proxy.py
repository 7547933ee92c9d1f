"""Makes one engine look like several workers, whose connection breaks at an exact event."""

import contextlib
import select
import socket
import socketserver
import threading


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server.proxy
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", proxy.port)) as engine:
            while True:
                (source, *_), _, _ = select.select([self.request, engine], [], [])
                data = source.recv(2**16)
                if source is self.request:
                    proxy.requests += data
                    passed = data
                else:
                    passed = proxy.before_cut(data)
                (engine if source is self.request else self.request).sendall(passed)
                if not data or passed is not data:
                    return


class CuttingProxy:
    def __init__(self, port, workers=2):
        self.port = port
        self.events_left = None  # The next stream breaks when this many more events have passed.
        self.requests = b""
        self._servers = [socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Connection) for _ in range(workers)]
        self.urls = [f"http://127.0.0.1:{server.server_address[1]}" for server in self._servers]

    def before_cut(self, data):
        start = 0
        while self.events_left is not None and (start := data.find(b"data: ", start) + 1):
            self.events_left -= 1
            if self.events_left < 0:
                self.events_left = None
                return data[:start]
        return data

    def __enter__(self):
        for server in self._servers:
            server.proxy = self
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()
