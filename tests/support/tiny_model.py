"""Writes a small Hugging Face model folder, in milliseconds and with no network."""

import json
from pathlib import Path

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
EOS_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Each is one token after a space. Any other text takes about a token a byte.
_SENTENCE = (
    "the quick brown fox jumps over lazy dogs while small ships sail past green hills and old stone towers "
    "under bright stars every calm night when rivers run cold through wide open fields"
)
WORDS = _SENTENCE.split()


def write_tiny_model(
    directory,
    architecture="llama",
    *,
    weights=False,
    dtype="F32",
    shards=1,
    seed=0,
    chat_template=CHAT_TEMPLATE,
    added_tokens=None,
    **config,
):
    """Returns the folder. `config` overrides keys of config.json; `dtype` is F32, F16 or BF16.

    `added_tokens` maps further tokens to whether they are special.
    """
    folder = Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(added_tokens or {})
    config = {
        "architectures": [ARCHITECTURES[architecture]],
        "model_type": architecture,
        "vocab_size": len(tokenizer["model"]["vocab"]),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32 if architecture == "qwen3" else 16,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_TOKEN_ID,
        **config,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": chat_template,
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
    }
    for name, content in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", tokenizer_config)]:
        (folder / f"{name}.json").write_text(json.dumps(content))
    if weights:
        _write_weights(folder, _random_tensors(config, seed), dtype, shards)
    return folder


def _tokenizer(added_tokens):
    # Byte-level BPE spells each byte as a visible character: itself, or else the next one from U+0100.
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    alphabet = [chr(byte if byte in visible else next(spare)) for byte in range(256)]
    vocab = {token: number for number, token in enumerate([*SPECIAL_TOKENS, *alphabet])}
    merges = []
    for word in WORDS:
        token = alphabet[ord(" ")]
        for letter in word:
            if token + letter not in vocab:
                vocab[token + letter] = len(vocab)
                merges.append([token, letter])
            token += letter
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    for token in added_tokens:
        vocab[token] = len(vocab)
    added = dict.fromkeys(SPECIAL_TOKENS, True) | added_tokens
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, "special": added[token], **flags} for token in added],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _random_tensors(config, seed):
    import numpy as np

    random = np.random.default_rng(seed)
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    tensors = {"model.embed_tokens.weight": random.normal(size=(config["vocab_size"], hidden))}

    def linear(name, rows, columns, bias=False):
        # Large enough for attention to be sharp, so that a wrong position or mask changes the tokens.
        tensors[f"{name}.weight"] = random.normal(scale=1.5 / columns**0.5, size=(rows, columns))
        if bias:
            tensors[f"{name}.bias"] = random.normal(scale=0.3, size=rows)

    def norm(name, size):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, size)

    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for name, rows in [("q", queries), ("k", keys), ("v", keys)]:
            linear(f"{layer}.self_attn.{name}_proj", rows, hidden, kind == "qwen2" or config.get("attention_bias"))
        linear(f"{layer}.self_attn.o_proj", hidden, queries, config.get("attention_bias"))
        if kind == "qwen3":
            norm(f"{layer}.self_attn.q_norm", config["head_dim"])
            norm(f"{layer}.self_attn.k_norm", config["head_dim"])
        for name, shape in [("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))]:
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    return tensors


def write_safetensors(path, tensors, dtype="F32"):
    header = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, tensor in tensors.items():
        values = tensor.astype("<f2" if dtype == "F16" else "<f4")
        raw = ((values.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else values).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def _write_weights(folder, tensors, dtype, shards):
    names = list(tensors)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else []
    for number, file in enumerate(files or ["model.safetensors"]):
        write_safetensors(folder / file, {name: tensors[name] for name in names[number::shards]}, dtype)
    if files:
        index = {"metadata": {}, "weight_map": {name: files[n % shards] for n, name in enumerate(names)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
