"""An HTTP server whose answer on each path a test sets, to see what probing makes of it."""

import contextlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.coordinator_process import MODEL

HANG = object()


def listing(*names, **fields):
    return {"object": "list", "data": [{"id": name, "object": "model", **fields} for name in names]}


class Scripted:
    """`routes` maps a path to a JSON value, bytes, a status or `HANG`. Other paths get 404."""

    def __init__(self, routes=None, prefix="", key=None, tls=None):
        self.routes = {"/health": {}, "/v1/models": listing(MODEL), **(routes or {})}
        self.prefix, self.key, self.tls, self.port = prefix, key, tls, 0
        self.hits, self.credentials = Counter(), set()

    def __enter__(self):
        script, stopped = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = self.path.removeprefix(script.prefix) if self.path.startswith(script.prefix) else None
                answer = script.routes.get(path, 404)
                script.hits[path] += 1
                script.credentials.add(self.headers["authorization"])
                if script.key and self.headers["authorization"] != f"Bearer {script.key}":
                    answer = 401
                if answer is HANG:
                    while script.routes.get(path) is HANG and not stopped.wait(0.05):
                        pass
                    return
                status, value = (answer, {}) if isinstance(answer, int) else (200, answer)
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

            def log_message(self, *_):
                pass

        self._server, self._stopped = ThreadingHTTPServer(("127.0.0.1", self.port), Handler), stopped
        self.port = self._server.server_port
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.id = f"127.0.0.1:{self.port}{self.prefix}"
        self.url = f"{'https' if self.tls else 'http'}://{self.id}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    start, stop = __enter__, __exit__
