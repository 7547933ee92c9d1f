"""A stand-in for an OpenAI-compatible engine, in a thread or as `python -m tests.support.engine --port N`.

A token is a word, and each word is a function of the text before it, so `expected_text` gives any reply's
exact text and a wrong continuation shows. A test can take over a request to send any bytes at all.
"""

import argparse
import contextlib
import json
import os
import select
import socket
import threading
import time
import uuid
import zlib
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "words"
SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def words_after(text):
    state = zlib.crc32(text.encode(errors="replace"))
    while True:
        word = f" w{state % 10000}" + "é世🙂"[state % 3] * (state % 5 == 0)
        state = zlib.crc32(word.encode(), state)
        yield word


def expected_text(prompt, tokens):
    """For a chat, `prompt` is its messages' contents, joined."""
    words = words_after(prompt)
    return "".join(next(words) for _ in range(tokens))


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


class Visit(BaseHTTPRequestHandler):
    """One connection, and the request that it carries now."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.engine = self.server.engine
        self.engine.connections.add(self.connection)
        with contextlib.suppress(OSError):
            super().handle()
        self.engine.connections.discard(self.connection)

    def do_GET(self):
        engine, path = self.engine, self.path.removeprefix(self.engine.prefix)
        if path == "/health":
            engine.health(self)
        elif path == "/v1/models" and not engine.loading:
            cards = [
                {"id": name, "object": "model", "owned_by": engine.owner, "max_model_len": 9999}
                for name in engine.models
            ]
            self.send_json({"object": "list", "data": cards})
        else:
            self.send_json({"detail": "no"}, 503 if engine.loading else 404)

    def do_POST(self):
        engine = self.engine
        self.body = self.rfile.read(int(self.headers["content-length"]))
        route = self.path.removeprefix(engine.prefix).partition("?")[0]
        if route == "/tokenize" and not engine.scripts:
            count = len(json.loads(self.body)["prompt"].split())
            self.send_json({"count": count}, 200 if engine.tokenizes else 404)
            return
        with engine.lock:
            engine.seen.append(Seen(self.path, self.headers, self.body))
            script = engine.scripts.popleft() if engine.scripts else engine.default_script
            engine.running += 1
            engine.most_running = max(engine.most_running, engine.running)
        try:
            script(self)
        finally:
            with engine.lock:
                engine.running -= 1

    def send(self, *parts):
        for part in parts:
            self.connection.sendall(part)

    def send_json(self, value, status=200, headers=b""):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\n%bcontent-length: %d\r\n\r\n"
        self.send(head % (status, headers, len(body)) + body)

    def hang_up(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def wait_for_hang_up(self, seconds=60):
        """True if the fleet closed the connection within that time."""
        poller = select.poll()
        poller.register(self.connection, select.POLLRDHUP)
        closed = bool(poller.poll(seconds * 1000))
        self.close_connection |= closed
        return closed

    def can_send(self, seconds):
        return bool(select.select([], [self.connection], [], seconds)[1])

    def generate(self, stop_after=None, per_event=1):
        """The ordinary reply; with `stop_after`, only that many of a stream's events."""
        request, chat = json.loads(self.body), "chat" in self.path
        if chat and request["messages"][-1]["role"] == "assistant" and not request.get("continue_final_message"):
            self.send_json({"error": {"message": "a chat must not end in an assistant message"}}, 400)
            return
        prompt = "".join(str(m.get("content")) for m in request["messages"]) if chat else str(request.get("prompt"))
        count, given = request.get("max_completion_tokens") or request.get("max_tokens") or 16, len(prompt.split())
        usage = {"prompt_tokens": given, "completion_tokens": count, "total_tokens": given + count}
        usage["prompt_tokens_details"] = {"cached_tokens": 0}
        envelope = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.get("model")}
        if not request.get("stream"):
            if self.wait_for_hang_up(self.engine.gap * count):
                return
            text = expected_text(prompt, count)
            said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            choices = [{"index": 0, **said, "finish_reason": "length"}]
            kind = "chat.completion" if chat else "text_completion"
            self.send_json({**envelope, "object": kind, "choices": choices, "usage": usage})
            return
        envelope["object"] = "chat.completion.chunk" if chat else "text_completion"

        def piece(text, finish=None, **delta):
            said = {"delta": {**delta, "content": text}} if chat else {"text": text}
            return chunk(event({**envelope, "choices": [{"index": 0, **said, "finish_reason": finish}]}))

        self.send(SSE_HEAD + (piece("", role="assistant") if chat else b""))
        words = words_after(prompt)
        for sent, start in enumerate(range(0, count, per_event)):
            if sent == stop_after or self.wait_for_hang_up(self.engine.gap):
                return
            self.send(piece("".join(next(words) for _ in range(min(per_event, count - start)))))
        if stop_after is None:
            asked = (request.get("stream_options") or {}).get("include_usage")
            counted = chunk(event({**envelope, "choices": [], "usage": usage})) if asked else b""
            self.send(piece("", "length") + counted + chunk(DONE) + LAST_CHUNK)


def one_at_a_time(script):
    lock = threading.Lock()

    def locked(visit):
        with lock:
            script(visit)

    return locked


class Seen:
    def __init__(self, path, headers, body):
        self.path, self.headers, self.body = path, headers, body

    @property
    def json(self):
        return json.loads(self.body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def handle_error(self, request, client_address):
        pass


class Engine:
    """`with Engine() as engine:`. `engine.scripts` takes functions of a `Visit` that answer the next POSTs."""

    def __init__(self, *models, port=0, host="127.0.0.1", owner="vllm", gap=0.0, prefix="", tls=None, visit=Visit):
        self.visit = visit
        self.models, self.owner, self.gap, self.prefix = models or (MODEL,), owner, gap, prefix
        self.host, self.port, self.tls = host, port, tls
        self.lock = threading.Lock()
        self.connections = set()
        self.running = 0
        self.reset()

    def reset(self):
        self.scripts, self.seen = deque(), []
        self.default_script = Visit.generate
        self.health = lambda visit: visit.send_json({}, 503 if self.loading else 200)
        self.loading, self.tokenizes, self.most_running = False, True, 0

    @property
    def url(self):
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.prefix}"

    def __enter__(self):
        family = {"address_family": socket.AF_INET6 if ":" in self.host else socket.AF_INET}
        self.server = type("Server", (_Server,), family)((self.host, self.port), self.visit)
        self.server.engine = self
        self.port = self.server.socket.getsockname()[1]
        if self.tls:
            self.server.socket = self.tls.wrap_socket(
                self.server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        """Ends as a killed engine does, with every connection."""
        self.server.shutdown()
        self.server.socket.close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gap", type=float, default=0.0, help="seconds between tokens")
    parser.add_argument("--load-seconds", type=float, default=0.0, help="answer 503 for this long first")
    parser.add_argument("--serial", action="store_true", help="answer one request at a time")
    parser.add_argument("--exit-unless", metavar="FILE", help="fail after loading, unless this file exists")
    options = parser.parse_args()
    with Engine(options.model, port=options.port, host=options.host, gap=options.gap) as engine:
        if options.serial:
            engine.default_script = one_at_a_time(Visit.generate)
        engine.loading = options.load_seconds > 0 or bool(options.exit_unless)
        print(f"listening on {engine.url}", flush=True)
        time.sleep(options.load_seconds)
        if options.exit_unless and not os.path.exists(options.exit_unless):
            raise SystemExit("out of memory while loading the weights")
        engine.loading = False
        threading.Event().wait()
