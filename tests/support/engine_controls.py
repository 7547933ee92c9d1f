"""The engines' admin routes, as methods of both a real engine and its stand-in. Each needs the server's `url`."""

import contextlib

import httpx

ADMIN_KEY = "admin-key"  # SGLang refuses to pause, or to load an adapter, without one.
ADMIN_HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}


class _Controls:
    def post(self, path, body=None):
        """A request that must succeed."""
        url = self.url + path
        reply = httpx.post(url, json=body, headers=ADMIN_HEADERS, timeout=180, trust_env=False, verify=False)
        assert reply.status_code == 200, reply.text
        return reply

    @contextlib.contextmanager
    def _between(self, begin, end, body=None, end_body=None):
        self.post(begin, body)
        try:
            yield
        finally:
            self.post(end, end_body)


class VllmControls(_Controls):
    def abort_all(self):
        self.post("/abort_requests", {})

    def paused(self):
        """A block in which running requests are aborted, and new ones are refused."""
        return self._between("/pause?mode=abort", "/resume")

    def asleep(self):
        """A block in which running requests are aborted, and new ones wait."""
        return self._between("/sleep?level=0", "/wake_up")

    def adapter(self, name, path="/adapter"):
        """A block in which that LoRA adapter is loaded."""
        named = {"lora_name": name}
        return self._between("/v1/load_lora_adapter", "/v1/unload_lora_adapter", {**named, "lora_path": path}, named)


class SglangControls(_Controls):
    def abort_all(self):
        self.post("/abort_request", {"abort_all": True})

    def paused(self):
        """A block in which running requests are aborted, and new ones wait."""
        return self._between("/pause_generation", "/continue_generation", {"mode": "abort"}, {})

    def adapter(self, name, path="/adapter"):
        """A block in which that LoRA adapter is loaded."""
        named = {"lora_name": name}
        return self._between("/load_lora_adapter", "/unload_lora_adapter", {**named, "lora_path": path}, named)
