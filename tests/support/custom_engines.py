"""Engines from outside Fleet, as `--engine tests.support.custom_engines:Class` loads them."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleet.generator.engine import EngineInfo, ModelError, Page
from fleet.generator.engines.sim import SimEngine

SLOW, STUCK, POISON = 297, 298, 299
GATED = 2


class Counting:
    """The least that an engine can be. It counts upwards, and some tokens make it misbehave."""

    def __init__(self, config):
        if "refuse" in config.options:
            raise ModelError(config.options["refuse"])
        config.progress("warming up")
        self._gate = Path(config.options.get("gate", "/"))
        self._wait_for(Path(config.options.get("load_gate", "/")))
        self.info = EngineInfo(vocab_size=400, max_context=4096, kv_bytes_per_token=1)

    def open(self, sequence):
        pass

    def close(self, sequence):
        pass

    def prefill(self, sequence, tokens):
        if SLOW in tokens:
            self._wait_for(self._gate)
        while STUCK in tokens:
            pass
        if POISON in tokens:
            raise RuntimeError("poisoned")
        return self.decode([sequence], tokens[-1:])

    def decode(self, sequences, tokens):
        return 30 * np.eye(400, dtype=np.float32)[(np.array(tokens) + 1) % 400]

    def _wait_for(self, path):
        while not path.exists():
            time.sleep(0.01)


class Crashing(Counting):
    """Dies at the token `always`, once `gate` exists, and once at each token that names a file in `once`."""

    def __init__(self, config):
        super().__init__(config)
        self._always, self._once = config.options["always"], Path(config.options["once"])

    def decode(self, sequences, tokens):
        for token in tokens:
            if token == self._always:
                self._wait_for(self._gate)
                os._exit(1)
            if (mark := self._once / str(token)).exists():
                mark.unlink()
                os._exit(1)
        time.sleep(0.002)
        return super().decode(sequences, tokens)


class LateWriter(SimEngine):
    """Hands each page over before it is written, as an engine does whose copies from a device are asynchronous.

    It computes a chunk with the token `GATED` only once the file `gate` exists.
    """

    def __init__(self, config):
        options = dict(config.options)
        self._gate = Path(options.pop("gate", "/"))
        super().__init__(replace(config, options=options))

    def prefill(self, sequence, tokens):
        while GATED in tokens and not self._gate.exists():
            time.sleep(0.01)
        return super().prefill(sequence, tokens)

    def save_kv(self, sequence, start, end):
        finished = super().save_kv(sequence, start, end).read(0)
        data, written = np.zeros_like(finished), threading.Event()

        def write():
            data[:] = finished
            written.set()

        threading.Timer(0.05, write).start()
        return Page(data, written)
