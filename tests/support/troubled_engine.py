"""An engine for health tests, as a program. A completion's prompt says what it should do.

- `spin N` or `sleep N`: take N seconds, with or without the CPU.
- `refuse`: answer 500, this once. `break`: answer 500 from now on.
- `hang`: stop the scheduler for good, while the HTTP server goes on. `pause`: the same, but say so.
"""

import argparse
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    state = "running"

    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(200, {"data": [{"id": options.model, "owned_by": options.owner}]})
        elif self.path == "/health_generate" and self.state == "hang":
            threading.Event().wait()
        elif self.path == "/health_generate" and self.state == "pause":
            self.reply(503, {"reason": "sleeping"})
        else:
            self.reply(options.health if self.path.startswith("/health") else 404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        action, _, seconds = body.get("prompt", "").partition(" ")
        print(f"{options.model} was asked to {action}", flush=True)
        if action in ("break", "hang", "pause"):
            Handler.state = action
        end = time.monotonic() + float(seconds or 0)
        while time.monotonic() < end:
            time.sleep(0.05 if action == "sleep" else 0.001)
            if action == "spin":
                sum(range(20_000))
        if action == "refuse" or self.state == "break" or (options.no_chat and "messages" in body):
            self.reply(500, {"error": {"message": "no"}})
        else:
            self.reply(200, {"choices": [{"index": 0, "text": "done", "finish_reason": "stop"}]})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("model")
    parser.add_argument("--owner", default="nobody")
    parser.add_argument("--health", type=int, default=200, help="the status of /health")
    parser.add_argument("--one-thread", action="store_true")
    parser.add_argument("--no-chat", action="store_true", help="answer every chat with a 500")
    options = parser.parse_args()
    (HTTPServer if options.one_thread else ThreadingHTTPServer)(("127.0.0.1", options.port), Handler).serve_forever()
