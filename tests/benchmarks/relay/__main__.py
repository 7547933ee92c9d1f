"""`python -m tests.benchmarks.relay`: prints lines of JSON. The gateway has one core, and the load another."""

import asyncio
import os
import resource
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median

import click
import uvloop

from tests.benchmarks.gateway import Gateway, GatewayError, fleet_template
from tests.benchmarks.relay.apis import APIS, CHAT, Api
from tests.benchmarks.relay.callers import API_KEY, Callers, chat_bodies
from tests.benchmarks.relay.canned import REPLY_WORDS, CannedUpstream, Pace
from tests.benchmarks.report import report

_UPSTREAMS = 4
_KB = 1024
_PEER_FLAGS = (
    "--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {admin} --worker-urls {urls}"
)
_PEERS = {
    "smg": f"launch {_PEER_FLAGS} --policy cache_aware --log-level warn --disable-tokenizer-autoload",
    "vllm-router": f"{_PEER_FLAGS} --policy round_robin --log-level warning",
}
_NGINX = """daemon off; master_process off; pid %(dir)s/pid; error_log stderr; events { worker_connections 8192; }
http { access_log off; client_body_buffer_size 1m; client_body_temp_path %(dir)s; proxy_temp_path %(dir)s;
  fastcgi_temp_path %(dir)s; uwsgi_temp_path %(dir)s; scgi_temp_path %(dir)s; keepalive_requests 1000000;
  upstream engines { %(servers)s keepalive 1024; keepalive_requests 1000000; }
  server { listen 127.0.0.1:%(port)d; location / { proxy_pass http://engines; proxy_http_version 1.1;
    proxy_set_header Connection ""; proxy_buffering off; } } }"""


class Bench:
    def __init__(self, upstreams: list[str], pace: Pace, seconds: float, core: int) -> None:
        self._upstreams = upstreams
        self._pace = pace
        self._seconds = seconds
        self._core = core

    @asynccontextmanager
    async def gateway(self, template: str) -> AsyncIterator[Gateway]:
        with tempfile.TemporaryDirectory(prefix="fleet-bench-") as scratch:
            command = f"taskset -c {self._core} {template}".replace("{scratch}", scratch)
            gateway = Gateway(command, self._upstreams, API_KEY)
            _write_nginx_config(scratch, gateway.port, self._upstreams)
            async with gateway:
                yield gateway

    async def request_cost(self, gateway: Gateway, size: int, connections: int) -> float:
        bodies = chat_bodies(size, min(4096, 2**25 // size))
        async with Callers(gateway.url, bodies, connections, REPLY_WORDS, 0.1) as callers:
            await asyncio.sleep(0.7)
            return await self._cpu_per(gateway, lambda: callers.answered)

    async def lone_time(self, gateway: Gateway) -> float:
        """The mean microseconds that a small request takes when it is the only one."""
        async with Callers(gateway.url, chat_bodies(_KB, 4096), 1, REPLY_WORDS, 0) as callers:
            await asyncio.sleep(1)
            return 1e6 / callers.answered

    async def event_cost(
        self, gateway: Gateway, streams: int, events: int, gap: float, api: Api = CHAT
    ) -> tuple[float, float]:
        """CPU microseconds per event, and the kilobytes that each open stream adds."""
        self._pace.events = events
        self._pace.gap_seconds = gap
        self._pace.has_messages = api.engine_has_messages
        idle = _memory(gateway)
        async with Callers(gateway.url, chat_bodies(_KB, 1024, stream=True, api=api), streams, events, 2, api):
            await asyncio.sleep(2.5)
            cost = await self._cpu_per(gateway, lambda: self._pace.sent)
            return cost, (_memory(gateway) - idle) / streams / _KB

    async def _cpu_per(self, gateway: Gateway, count: Callable[[], int]) -> float:
        cpu = gateway.cpu_seconds()
        done = count()
        await asyncio.sleep(self._seconds)
        return (gateway.cpu_seconds() - cpu) / max(count() - done, 1) * 1e6


def _write_nginx_config(directory: str, port: int, upstreams: list[str]) -> None:
    servers = "".join(f"server {url.removeprefix('http://')};" for url in upstreams)
    Path(directory, "nginx.conf").write_text(_NGINX % {"dir": directory, "servers": servers, "port": port})


def _memory(gateway: Gateway) -> int:
    return sum(process.memory_full_info().pss for process in gateway.processes())


async def _compare(bench: Bench, templates: dict[str, str], runs: int) -> None:
    costs: dict[str, list[dict[str, float]]] = {name: [] for name in templates}
    for _ in range(runs):
        for name, template in templates.items():
            async with bench.gateway(template) as gateway:
                small = await bench.request_cost(gateway, _KB, 64)
                large = await bench.request_cost(gateway, 128 * _KB, 16)
                lone = await bench.lone_time(gateway)
                event, _ = await bench.event_cost(gateway, 512, 100, 0.02)
            costs[name].append({"request_1k": small, "request_128k": large, "event": event, "lone": lone})
    for name, own in costs.items():
        micros = {f"{kind}_us": median(run[kind] for run in own) for kind in own[0]}
        pairs = list(zip(costs["fleet"], own, strict=True))
        ratios = {f"fleet_ratio_{kind}": median(ours[kind] / run[kind] for ours, run in pairs) for kind in own[0]}
        report("relay", gateway=name, **micros, **(ratios if name != "fleet" else {}))


async def _compare_apis(bench: Bench, template: str, runs: int) -> None:
    costs = []
    for _ in range(runs):
        async with bench.gateway(template) as gateway:
            costs.append(
                {name: (await bench.event_cost(gateway, 256, 100, 0.02, api))[0] for name, api in APIS.items()}
            )
    for name in APIS:
        ratio = median(run[name] / run["chat"] for run in costs)
        report("apis", stream=name, event_us=median(run[name] for run in costs), ratio_to_chat=ratio)


async def _scale(bench: Bench, template: str) -> None:
    for streams in (500, 5000):
        async with bench.gateway(template) as gateway:
            cost, memory = await bench.event_cost(gateway, streams, 1000, 0.25)
        report("streams", streams=streams, event_us=cost, kb_per_stream=memory)
    async with bench.gateway(template) as gateway:
        costs = [await bench.request_cost(gateway, size * _KB, 16) for size in (128, 1280)]
    report("bodies", request_128k_us=costs[0], request_1280k_us=costs[1], ratio=costs[1] / costs[0])


async def _run(templates: dict[str, str], runs: int, seconds: float, only_apis: bool, only_peers: bool) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[-1]})
    pace = Pace()
    upstreams = []
    async with AsyncExitStack() as stack:
        for _ in range(_UPSTREAMS):
            loop = asyncio.get_running_loop()
            server = await loop.create_server(lambda: CannedUpstream(pace), "127.0.0.1", 0, backlog=4096)
            stack.callback(server.close)
            upstreams.append(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        bench = Bench(upstreams, pace, seconds, cores[0])
        if not only_apis:
            await _compare(bench, templates, runs)
        if not (only_apis or only_peers):
            await _scale(bench, templates["fleet"])
        if not only_peers:
            await _compare_apis(bench, templates["fleet"], runs)


@click.command(context_settings={"show_default": True})
@click.option(
    "--peers", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Holds smg and vllm-router."
)
@click.option("--runs", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(0.1), default=3.0, help="The length of each measurement.")
@click.option("--only-apis", is_flag=True, help="Only compare the events of Fleet's APIs with one another.")
@click.option("--only-peers", is_flag=True, help="Only compare Fleet with its peers.")
def main(peers: Path | None, runs: int, seconds: float, only_apis: bool, only_peers: bool) -> None:
    """Measure Fleet, with its defaults and an API key, beside the peers and any nginx on PATH."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    templates = {"fleet": f"env FLEET_API_KEYS={API_KEY} {fleet_template(1)}"}
    if peers:
        templates |= {name: f"{shlex.quote(str(peers / name))} {flags}" for name, flags in _PEERS.items()}
    if nginx := shutil.which("nginx"):
        templates["nginx"] = f"{nginx} -e stderr -c {{scratch}}/nginx.conf"
    try:
        uvloop.run(_run(templates, runs, seconds, only_apis, only_peers))
    except GatewayError as error:
        raise click.ClickException(str(error)) from None


main()
