"""The engines of the base install. Their comparison with transformers is in tests/real/."""

import json
import os
import threading
import time

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer

from fleet.generator.engine import EngineConfig, ModelError
from fleet.generator.engines.onnx import graph
from fleet.generator.engines.onnx.checkpoint import Checkpoint
from fleet.generator.engines.onnx.engine import OnnxEngine
from fleet.generator.engines.onnx.quantization import rotation_factors
from fleet.generator.engines.sim import SimEngine, continuation
from tests.support.engine_conformance import ComputesAlike, Conformance, alone, prompt_of
from tests.support.tiny_model import EOS_TOKEN_ID, write_tiny_model

FAST = {"decode_tokens_per_second": 1e6, "prefill_tokens_per_second": 1e9}


def onnx(directory, precision="fp32", **config):
    return OnnxEngine(EngineConfig(directory=directory, precision=precision, **{"max_context": 512, **config}))


class TestSim(Conformance):
    @pytest.fixture
    def engine(self, model):
        return SimEngine(EngineConfig(directory=model, options={**FAST, "kv_bytes_per_token": 64}))

    @pytest.fixture
    def settings(self, model):
        return {"directory": str(model), "engine_options": FAST}

    def test_its_text_is_words_that_tokenize_back(self, model):
        tokenizer, tokens = Tokenizer.from_file(str(model / "tokenizer.json")), continuation(model, [1, 2], 200)
        text = tokenizer.decode(tokens)
        assert text.isprintable() and len(text.split()) == 200 and len(set(tokens)) > 50
        assert tokenizer.encode(text).ids == tokens

    def test_it_ends_replies_at_about_the_set_length(self, model):
        engine = SimEngine(EngineConfig(directory=model, options={**FAST, "mean_reply_tokens": "10"}))
        ends = [alone(engine, prompt_of(4, seed))[0] for seed in range(2000)].count(EOS_TOKEN_ID)
        assert 150 < ends < 250

    def test_it_is_no_faster_than_it_is_set_to_be(self, model):
        speeds = {"decode_tokens_per_second": 100, "prefill_tokens_per_second": 1000}
        engine, began = SimEngine(EngineConfig(directory=model, options=speeds)), time.monotonic()
        engine.open(1)
        engine.prefill(1, prompt_of(50))
        for _ in range(5):
            engine.decode([1], [3])
        assert time.monotonic() - began > 0.09


class TestOnnx(Conformance):
    @pytest.fixture
    def engine(self, model):
        return onnx(model)

    @pytest.fixture
    def settings(self, model):
        return {"directory": str(model), "engine": "onnx", "precision": "fp32"}


class TestOnnxWithHeadNormsAndAWindow(ComputesAlike):
    @pytest.fixture
    def engine(self, tmp_path):
        config = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
        return onnx(write_tiny_model(tmp_path, "qwen3", weights=True, **config))


@pytest.mark.parametrize(("stored", "precision"), [("BF16", "fp32"), ("F16", "fp32"), ("F32", "int8")])
def test_rounded_and_sharded_weights_predict_nearly_the_same(tmp_path, stored, precision):
    config = {"weights": True, "intermediate_size": 72}
    exact = alone(onnx(write_tiny_model(tmp_path / "exact", "qwen2", **config)), prompt_of(20))
    folder = write_tiny_model(tmp_path / "rounded", "qwen2", dtype=stored, shards=3, **config)
    assert 0 < np.abs(alone(onnx(folder, precision), prompt_of(20)) - exact).mean() < 0.1 * exact.std()


def test_in_int8_a_sequence_predicts_exactly_the_same_in_any_batch(model):
    engine = onnx(model, "int8")
    for sequence in range(4):
        engine.open(sequence)
        engine.prefill(sequence, prompt_of(20, sequence % 3))
    assert np.array_equal(engine.decode([3], [7])[0], engine.decode([0, 1, 2], [7, 8, 9])[0])


@pytest.mark.parametrize("size", [1, 13, 64, 576])
def test_the_int8_rotation_keeps_products_and_spreads_an_outlier(size):
    rotation = np.kron(*rotation_factors(size))
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(size), atol=1e-5)
    assert np.abs(rotation).max() <= 2 / np.sqrt(size)


def test_in_int8_activations_that_are_all_zero_stay_zero(tmp_path, monkeypatch):
    def read(self, name, *shape):
        return original(self, name, *shape) * ("up_proj" not in name)

    original = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", read)
    folder = write_tiny_model(tmp_path, weights=True)
    exact = alone(onnx(folder), prompt_of(20))
    assert np.abs(alone(onnx(folder, "int8"), prompt_of(20)) - exact).mean() < 0.1 * exact.std()


def test_a_closed_sequence_gives_its_memory_back(tmp_path):
    wide = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    engine = onnx(write_tiny_model(tmp_path, weights=True, **wide), max_context=8192)
    page, process = np.ones(16 * engine.info.kv_bytes_per_token, np.uint8), psutil.Process()
    before = process.memory_info().rss
    engine.open(1)
    engine.load_kv(1, [page] * 128)
    assert 0.9 < (process.memory_info().rss - before) / (128 * page.size) < 1.2
    engine.close(1)
    assert process.memory_info().rss - before < 13 * page.size


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "'yarn'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"head_dim": 24}, "24"),
    ],
)
def test_what_it_cannot_compute_is_refused_with_an_alternative(tmp_path, config, named):
    with pytest.raises(ModelError, match=f"{named}.*--engine transformers.*--upstream"):
        onnx(write_tiny_model(tmp_path, **config))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"", "cannot read"),
        (lambda data: data.replace(b"lm_head", b"my_head"), "no tensor lm_head.weight"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "is I32"),
    ],
)
def test_damaged_weights_are_named(tmp_path, damage, cause):
    weights = write_tiny_model(tmp_path, weights=True) / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(ModelError, match=cause):
        onnx(tmp_path)


def test_a_config_that_disagrees_with_the_weights_is_named(tmp_path):
    config = write_tiny_model(tmp_path, weights=True) / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "intermediate_size": 128}))
    with pytest.raises(ModelError, match=r"gate_proj.*\(96, 64\).*\(128, 64\)"):
        onnx(tmp_path)


class TestGraphCache:
    @pytest.fixture
    def conversions(self, tmp_path, monkeypatch):
        monkeypatch.delenv("CACHE_DIRECTORY")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
        write_tiny_model(tmp_path, weights=True)
        written, write_graph = [], graph.write_graph
        monkeypatch.setattr(graph, "write_graph", lambda path, *rest: written.append(write_graph(path, *rest)))
        return written

    def test_generators_that_start_together_convert_once(self, tmp_path, conversions):
        engines = []
        threads = [threading.Thread(target=lambda: engines.append(onnx(tmp_path))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (len(engines), len(conversions)) == (4, 1)

    def test_new_weights_replace_the_old_graph(self, tmp_path, conversions):
        old = alone(onnx(tmp_path), [5, 6])
        os.utime(write_tiny_model(tmp_path, weights=True, seed=1) / "model.safetensors", (1, 1))
        assert not np.allclose(alone(onnx(tmp_path), [5, 6]), old)
        assert len(list(tmp_path.glob("xdg/fleet/onnx/*/*/model.onnx"))) == 1

    def test_a_damaged_graph_is_made_again(self, tmp_path, conversions):
        expected = alone(onnx(tmp_path), [5, 6])
        next(tmp_path.glob("xdg/**/weights.bin")).unlink()
        assert np.array_equal(alone(onnx(tmp_path), [5, 6]), expected)
        assert len(conversions) == 2

    def test_a_cache_that_cannot_be_written_is_named(self, tmp_path, conversions):
        (tmp_path / "xdg").write_text("a file")
        with pytest.raises(ModelError, match="XDG_CACHE_HOME"):
            onnx(tmp_path)
