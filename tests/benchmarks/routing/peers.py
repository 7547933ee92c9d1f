"""The command templates of the routers that Fleet is compared with. `programs` is their virtual environment's `bin`."""

import shlex
from pathlib import Path

from fleet.bench.simulate.engine import EngineModel
from fleet.bench.trace import BLOCK_TOKENS
from ipc.routing_key import BYTES_PER_TOKEN
from tests.benchmarks.gateway import MODEL

# By gateway name, the values of `DYN_ROUTER_*` that differ from Dynamo's defaults. Tuned, Dynamo all but ignores
# decode load, favours a cached prefix, and holds requests until an engine is free to prefill, the shortest first.
DYNAMO_SETTINGS = {
    "dynamo": "",
    "dynamo-tuned": "PREFILL_LOAD_SCALE=1000,KV_OVERLAP_SCORE_CREDIT=3,QUEUE_THRESHOLD=0.01,QUEUE_POLICY=wspt",
}


def smg_template(programs: Path) -> str:
    return (
        f"{shlex.quote(str(programs / 'smg'))} launch --host 127.0.0.1 --port {{port}} "
        "--prometheus-host 127.0.0.1 --prometheus-port {admin} --worker-urls {urls} "
        "--policy cache_aware --log-level warn --disable-tokenizer-autoload"
    )


def dynamo_template(programs: Path, engine: EngineModel, settings: str) -> str:
    """`settings` are NAME=VALUE with commas between them, and each name lacks its `DYN_ROUTER_`."""
    variables = [f"DYN_ROUTER_{setting}" for setting in settings.split(",") if setting]
    command = [
        *("env", "OTEL_EXPORT_ENABLED=false", "DYN_LOG=warn", *variables),
        *(str(programs / "python"), str(Path(__file__).with_name("dynamo_gateway.py")), "--model", MODEL),
        *("--block-bytes", str(BLOCK_TOKENS * BYTES_PER_TOKEN)),
        *("--cache-blocks", str(engine.cache_tokens // BLOCK_TOKENS)),
    ]
    return shlex.join(command) + " --port {port} {urls}"
