"""Fleet's engines give the tokens that transformers gives, in fp32."""

import numpy as np
import pytest

from fleet.generator.engine import EngineConfig, ModelError
from fleet.generator.engines.catalog import import_engine
from fleet.generator.fetch import fetch_model
from fleet.generator.loading import load_engine
from ipc import metrics
from ipc.settings.generator import GeneratorSettings
from tests.support.engine_conformance import ComputesAlike, Conformance, alone, assert_same, prompt_of
from tests.support.generator_process import Rig
from tests.support.tiny_model import write_tiny_model

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "The keeper climbed the tower at dusk, as he had for thirty years, and trimmed the lamp. Far out, a ship was "
    "beating against the wind. He wrote her name in the log, made some tea, and sat down to wait for the morning."
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FAMILY = {
    "llama": ("llama", {}),
    "llama, tied, bf16, sharded": ("llama", {"tie_word_embeddings": True, "dtype": "BF16", "shards": 3}),
    "llama with biases, fp16": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "F16"}),
    "llama3 rope": ("llama", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rope as transformers 5 writes it": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "mistral": ("mistral", {"head_dim": 32}),
    "mistral with a window": ("mistral", {"sliding_window": 9}),
    "qwen2 with an unused window": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2 with a window": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {}),
    "qwen3 with layer types": ("qwen3", {**WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}),
}
SMALL = {"vocab_size": 400, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
# By model type: its config, and whether its state can be cut into pages.
OTHERS = {
    "gpt2": ({}, True),
    "bloom": ({}, True),
    "gemma2": ({**GROUPED, "head_dim": 16, "sliding_window": 9}, True),
    "mixtral": ({**GROUPED, "num_local_experts": 4}, True),
    "mamba": ({}, False),
    "lfm2": ({**GROUPED, "layer_types": ["conv", "full_attention"]}, False),
}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def make(engine, directory, **options):
    config = EngineConfig(directory=directory, precision="fp32", max_context=1024, options=options)
    return import_engine(engine)(config)


def write_other(directory, kind):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **OTHERS[kind][0], initializer_range=0.15)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def reference(directory):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).requires_grad_(False)


def assert_greedy_equal(engine, directory):
    import torch

    tokens, rows = prompt_of(100), []
    engine.open(1)
    for start in range(0, 100, 32):
        logits = engine.prefill(1, tokens[start : start + 32])
    for _ in range(24):
        rows.append(logits[0])
        tokens.append(int(logits.argmax()))
        logits = engine.decode([1], tokens[-1:])
    expected = reference(directory)(torch.tensor([tokens[:-1]]), use_cache=False).logits[0, 99:].numpy()
    assert tokens[100:] == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(np.stack(rows), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("engine", ["onnx", "transformers"])
@pytest.mark.parametrize("variant", FAMILY)
def test_tiny_models_of_the_llama_family(tmp_path, engine, variant):
    architecture, config = FAMILY[variant]
    write_tiny_model(tmp_path, architecture, weights=True, **config)
    assert_greedy_equal(make(engine, tmp_path), tmp_path)


@pytest.mark.parametrize("kind", OTHERS)
class TestOtherArchitectures(ComputesAlike):
    @pytest.fixture
    def engine(self, tmp_path, kind):
        return make("transformers", write_other(tmp_path, kind))

    def test_it_gives_the_reference_tokens(self, engine, tmp_path, kind):
        assert bool(engine.info.kv_format) == OTHERS[kind][1]
        assert_greedy_equal(engine, tmp_path)


class TestTransformersEngine(Conformance):
    @pytest.fixture
    def engine(self, settings, tmp_path):
        return make("transformers", tmp_path / "model")

    @pytest.fixture
    def settings(self, tmp_path):
        folder = write_tiny_model(tmp_path / "model", "mistral", weights=True, sliding_window=20)
        return {"directory": str(folder), "engine": "transformers", "precision": "fp32"}

    def test_a_model_s_own_code_never_runs(self, tmp_path):
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        write_tiny_model(tmp_path, model_type="own", auto_map=classes, weights=True)
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        with pytest.raises(ModelError, match="remote code"):
            make("transformers", tmp_path)
        assert not (tmp_path / "ran").exists()

    def test_it_asks_for_the_gpu_that_its_index_names(self, tmp_path, monkeypatch):
        import torch

        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 100)
        settings = GeneratorSettings(model="tiny", directory=str(tmp_path), engine="transformers", index=199)
        with pytest.raises(ModelError, match="device 'cuda:99'"):
            load_engine(settings)

    def test_a_missing_tensor_or_device_is_named(self, tmp_path):
        weights = write_tiny_model(tmp_path, weights=True) / "model.safetensors"
        with pytest.raises(ModelError, match="device 'cuda:99'"):
            make("transformers", tmp_path, device="cuda:99")
        weights.write_bytes(weights.read_bytes().replace(b"lm_head", b"my_head"))
        with pytest.raises(ModelError, match=r"no tensor lm_head\.weight"):
            make("transformers", tmp_path)


class TestTransformersEngineWithTensorPages:
    @pytest.fixture
    def engine(self, tmp_path):
        config = EngineConfig(directory=write_tiny_model(tmp_path, weights=True), tensor_pages=True)
        engine = import_engine("transformers")(config)
        assert engine.info.page_device == "cpu"
        return engine

    test_its_pages_stand_in_for_tokens = Conformance.test_saved_pages_outlive_their_sequence_and_stand_in_for_its_tokens


def test_in_int8_a_prompt_predicts_the_same_however_a_cache_hit_cuts_it():
    engine = import_engine("onnx")(EngineConfig(directory=fetch_model(REAL_MODEL, weights=True), precision="int8"))
    tokens = prompt_of(49)
    for cut in (1, 16, 48):
        engine.open(cut)
        engine.prefill(cut, tokens[:cut])
        assert_same(engine.prefill(cut, tokens[cut:]), alone(engine, tokens))


def test_in_int8_the_real_model_predicts_nearly_what_transformers_does():
    import torch
    import transformers

    folder = fetch_model(REAL_MODEL, weights=True)
    engine = import_engine("onnx")(EngineConfig(directory=folder, precision="int8"))
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE)
    engine.open(1)
    actual = torch.from_numpy(np.concatenate([engine.decode([1], [token]) for token in tokens])).log_softmax(1)
    expected = reference(folder)(torch.tensor([tokens])).logits[0].log_softmax(1)
    # The mean KL divergence, in nats. Without the rotation that spreads outliers, it is several times this bound.
    assert (expected.exp() * (expected - actual)).sum(1).mean() < 0.01


def test_the_real_model_alone_batched_and_handed_off(tmp_path):
    import torch
    import transformers

    folder = fetch_model(REAL_MODEL, weights=True)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), reference(folder)
    questions = ["Why is the sky blue?", "Write a haiku about ships. " * 25, "Comment dit-on « bonjour » en japonais ?"]
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
        for text in questions
    ]
    expected = [
        model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    stop = {"stop_token_ids": [tokenizer.eos_token_id]}
    with Rig(tmp_path, folder) as rig:
        for name in ("prefill-0", "decode-0"):
            rig.launch(name, engine="onnx", precision="fp32")
        rig.wait_ready("prefill-0", "decode-0")
        batched = [rig.submit("decode-0", prompt, 32, stop, cache_salt="apart") for prompt in prompts]
        rig.finish(*batched)
        assert [reply.tokens for reply in batched] == expected
        handed = [rig.finish(rig.hand_off("prefill-0", "decode-0", prompt, 32, sampling=stop)[1]) for prompt in prompts]
        assert [reply.tokens for reply in handed] == expected
        moved = sum(len(prompt) - 1 - reply.cached_tokens for prompt, reply in zip(prompts, handed, strict=True))
        assert rig.metric(metrics.KV_TRANSFER_BYTES, "shm") == moved * 46080
