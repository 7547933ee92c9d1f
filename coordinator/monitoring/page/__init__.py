"""The web page at `/`: one document with its style and scripts inside, allowed by hash and nothing else."""

import base64
import functools
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse

_SCRIPTS = ("dom.js", "charts.js", "requests.js", "fleet.js")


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


async def page(request: Request) -> HTMLResponse:
    document, headers = _assemble()
    return HTMLResponse(document, headers=headers)
