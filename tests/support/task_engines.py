"""Engines for tasks other than text, which a test can hold in the middle of their work."""

import time
from dataclasses import replace
from pathlib import Path

from fleet.generator.engines.onnx.encoder import OnnxEncoder

GATE_TOKEN, POISON_TOKEN = 4, 5  # "a" and "b"


def wait_at_gate(folder):
    """Writes the file `reached`, and waits for the file `open`."""
    Path(folder, "reached").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.005)


class GatedEncoder(OnnxEncoder):
    def __init__(self, config, task):
        super().__init__(replace(config, options={}), task)
        self.gate = config.options["gate"]

    def encode(self, tokens, token_types, lengths):
        if POISON_TOKEN in tokens:
            raise RuntimeError("poisoned")
        if GATE_TOKEN in tokens:
            wait_at_gate(self.gate)
        return super().encode(tokens, token_types, lengths)
