"""The web page at `/`: one document with its style and scripts inside, allowed by hash and nothing else."""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from starlette.responses import HTMLResponse

_SCRIPTS = ("dom.js", "api.js", "charts.js", "requests.js", "admin.js", "tables.js", "chat.js", "fleet.js")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _assemble() -> tuple[str, dict[str, str]]:
    def read(name: str) -> str:
        return (files(__name__) / name).read_text(encoding="utf-8")

    style = read("style.css")
    script = "\n".join(map(read, _SCRIPTS))
    document = read("index.html").replace("<style></style>", f"<style>{style}</style>")
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {"content-security-policy": policy, "x-content-type-options": "nosniff", "cache-control": "no-store"}
    return document.replace("></script>", f">{script}</script>"), headers


def page(status: int = 200, more_headers: Mapping[str, str] | None = None) -> HTMLResponse:
    """It holds nothing of the fleet, so it can be the body of a refusal, and then asks for the token."""
    document, headers = _assemble()
    return HTMLResponse(document, status, {**headers, **(more_headers or {})})
