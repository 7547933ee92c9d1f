"""Reads a config as `fleetctl` does, on a machine with eight CUDA devices."""

import re

import yaml

from fleet.settings.engines import instances
from fleet.settings.load import load
from fleet.settings.sources import Sources
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", "ZE_AFFINITY_MASK")


def loaded(text, directory="/nowhere"):
    return load(Sources(config="fleet.yaml", text=text, directory=str(directory)))


def config(*entries, **settings):
    """Entry i is on line i + 2."""
    lines = (yaml.safe_dump({"model": "m", **entry}, default_flow_style=True, width=10**6) for entry in entries)
    return "engines:\n" + "".join(f"  - {line}" for line in lines) + (yaml.safe_dump(settings) if settings else "")


def launched(*entries, **settings):
    return {engine.name: engine for engine in instances(loaded(config(*entries, **settings)).settings, {})}


def flag(engine, name):
    return engine.argv[engine.argv.index(name) + 1] if name in engine.argv else None


def examples(page):
    return re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
