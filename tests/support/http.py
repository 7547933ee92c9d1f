"""Clients that see a reply as it is on the wire."""

import http.client
import json
import select
import socket
from dataclasses import dataclass

from tests.support.engine import MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def chat(text="Hello", **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}


def completion(text="Hello", **fields):
    return {"model": MODEL, "prompt": text, **fields}


def post_bytes(path, body, headers=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n%bcontent-length: %d\r\n\r\n"
    return head % (path.encode(), headers, len(body)) + body


class RawClient:
    """One connection that never retries."""

    def __init__(self, port, timeout=30):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout)
        self.file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def has_reply(self):
        return bool(select.select([self.socket], [], [], 0)[0])

    def read_head(self):
        status = int(self.file.readline().split()[1])
        return status, http.client.parse_headers(self.file)

    def read_chunk(self):
        return self.file.read(int(self.file.readline(), 16) + 2)[:-2]

    def read_reply(self):
        status, headers = self.read_head()
        if headers["transfer-encoding"]:
            return status, headers, b"".join(iter(self.read_chunk, b""))
        return status, headers, self.file.read(int(headers["content-length"] or -1))

    def is_closed(self):
        return self.file.read(1) == b""


@dataclass
class Stream:
    """A finished event stream of chat or completion chunks."""

    raw: bytes

    @property
    def events(self):
        return [json.loads(line[5:]) for line in self.raw.splitlines() if line.startswith(b"data: {")]

    @property
    def text(self):
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)

    @property
    def error(self):
        return next((event["error"]["message"] for event in self.events if "error" in event), None)

    @property
    def usage(self):
        return next((event["usage"] for event in self.events if event.get("usage")), None)

    @property
    def is_whole(self):
        one_id = len({event.get("id") for event in self.events}) == 1
        return one_id and not self.error and self.raw.count(b"[DONE]") == 1 and self.raw.endswith(b"[DONE]\n\n")
