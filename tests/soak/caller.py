"""One client of a port, which never retries and notes each route that it calls."""

import http.client
import json
import uuid

TIMEOUT_SECONDS = 300


class Caller:
    def __init__(self, port, secret, calls):
        """`calls` gets each request's method and path."""
        self.port = port
        self.calls = calls
        self.headers = None  # of the latest reply
        self._secret = secret
        self._connection = http.client.HTTPConnection("127.0.0.1", port, TIMEOUT_SECONDS)

    def open(self, method, path, body=None, headers=None):
        """Sends a request, and reads only the reply's head."""
        self.calls.append((method, path.partition("?")[0]))
        own = {"authorization": f"Bearer {self._secret}", "content-type": "application/json"}
        own["x-request-id"] = uuid.uuid4().hex  # Fleet keeps a record of each request that has a client's id.
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self._connection.request(method, path, payload, own | (headers or {}))
        reply = self._connection.getresponse()
        self.headers = reply.headers
        return reply

    def read(self, method, path, body=None, status=200, headers=None):
        reply = self.open(method, path, body, headers)
        content = reply.read()
        assert reply.status == status, f"{method} {path} answered {reply.status}: {content[:300]}"
        return content

    def get(self, path, **options):
        return json.loads(self.read("GET", path, **options))

    def post(self, path, body=None, **options):
        return json.loads(self.read("POST", path, body, **options))

    def delete(self, path, **options):
        return json.loads(self.read("DELETE", path, **options))

    def hang_up(self):
        """The next request opens a new connection."""
        self._connection.close()
