"""Engines for tasks other than text, which a test can hold in the middle of their work."""

import json
import random
import time
from dataclasses import replace
from pathlib import Path

from fleet.generator.engines.onnx.encoder import OnnxEncoder
from fleet.generator.task_engine import Media, Refusal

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


def write_pipeline_index(folder, task):
    folder.mkdir(parents=True, exist_ok=True)
    name = {"image": "StableDiffusionPipeline", "video": "CogVideoXPipeline"}[task]
    (folder / "model_index.json").write_text(json.dumps({"_class_name": name}))
    return folder


def noise(seed, size=(64, 64)):
    """What `NoiseRenderer` makes: a byte for each pixel."""
    return random.Random(seed).randbytes(size[0] * size[1])


class NoiseRenderer:
    """Its prompt is a command. `wait FOLDER` repeats the step at 50% until the gate there opens."""

    def __init__(self, config=None, task=None):
        pass

    def check(self, request):
        if request.prompt == "refuse":
            raise Refusal("It was refused at once.")

    def render(self, request, on_step):
        command, _, folder = request.prompt.partition(" ")
        if command == "object":
            raise Refusal("It was refused later.")
        try:
            while command == "wait" and not Path(folder, "open").exists():
                on_step(0.5)
                Path(folder, "reached").touch()
                time.sleep(0.02)
        except BaseException:
            Path(folder, "cancelled").touch()
            raise
        size = request.size or (64, 64)
        files = [b"".join(request.images) + noise(request.seed + index, size) for index in range(request.count)]
        return Media(files=files, size=size, seconds=2.5)
