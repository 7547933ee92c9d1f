"""A stand-in for an engine that makes videos and images, with the routes and statuses of TensorRT-LLM's."""

import itertools
import json
import uuid
from urllib.parse import unquote, urlsplit

from tests.support.engine import Engine, Visit

BLOCK = bytes(range(256)) * 256


class MediaVisit(Visit):
    def do_GET(self):
        self._serve() if self.path.startswith(("/v1/videos", "/v1/images")) else super().do_GET()

    def _serve(self):
        engine = self.engine
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        engine.calls.append((self.command, self.path, body))
        _, _, _, name, action = [*map(unquote, urlsplit(self.path).path.split("/")), "", ""][:5]
        job = engine.jobs.get(name)
        if self.command == "POST" and name in ("generations", "edits"):
            self._make_image()
        elif self.command == "POST" and (not name or job):
            self._make_video(body)
        elif job is None:
            self.send_json({"error": {"message": "no such job"}}, 404)
        elif self.command == "DELETE":
            del engine.jobs[name]
            self.send_json({"deleted": True})
        elif action != "content":
            answer = dict(job)
            engine.before_poll_reply()
            self.send_json(answer)
        elif job["status"] != "completed":
            self.send_json({"error": {"message": "not ready"}}, 400)
        else:
            self._send_content(job)

    do_POST = do_DELETE = _serve

    def _make_video(self, body):
        if b"invalid" in body:
            self.send_json({"detail": "bad size"}, 422)
            return
        name = next(self.engine.ids)
        self.engine.jobs[name] = {"id": name, "object": "video", "status": "queued", "port": self.engine.port}
        self.send_json(self.engine.jobs[name], 202)

    def _make_image(self):
        name = f"image_{uuid.uuid4().hex}"
        self.engine.jobs[name] = {"status": "completed"}
        image = {"url": f"{self.engine.url}/v1/images/{name}/content?i=0", **self.engine.image_fields}
        self.engine.last_image_reply = json.dumps({"created": 1, "data": [image]}, indent=1).encode()
        self.send_json(self.engine.last_image_reply)

    def _send_content(self, job):
        blocks = job.get("blocks", 1)
        self.send(b"HTTP/1.1 200 OK\r\ncontent-type: video/mp4\r\ncontent-length: %d\r\n\r\n" % (blocks * len(BLOCK)))
        for job["sent"] in range(1, blocks + 1):
            if job["sent"] == job.get("cut_at"):
                self.hang_up()
                return
            self.send(BLOCK)


class MediaEngine(Engine):
    def reset(self):
        super().reset()
        self.jobs, self.calls, self.image_fields = {}, [], {}
        self.ids = (f"video_{uuid.uuid4().hex}" for _ in itertools.count())
        self.before_poll_reply = lambda: None

    def __enter__(self):
        super().__enter__()
        self.server.RequestHandlerClass = MediaVisit
        return self
