"""A real llama.cpp server, on a GGUF written from the default model's safetensors."""

import contextlib
import json
import os
import shutil
import subprocess

import httpx

from fleet.generator.fetch import fetch_model
from tests.support.fleet import free_port, wait_until
from tests.support.paths import ROOT

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "smollm"


def llama_server():
    program = shutil.which("llama-server")
    assert program, "llama-server is not on PATH; `make test-real` installs it"
    return program


def gguf_path():
    path = ROOT / ".tools" / "smollm2-135m-f16.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        write_gguf(fetch_model(SOURCE, weights=True, progress=print), partial)
        partial.replace(path)
    return path


def write_gguf(directory, target):
    import gguf
    from safetensors.torch import load_file

    config = json.loads((directory / "config.json").read_text())
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in vocabulary])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((directory / "tokenizer_config.json").read_text())["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(directory / "model.safetensors").items():
        weight = tensor.float().numpy()
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates adjacent pairs, where transformers pairs the two halves of a head.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(
            names.get_name(name, (".weight",)), weight.astype("float16" if weight.ndim > 1 else "float32")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_command(port, model=None):
    return [
        llama_server(),
        "-m",
        str(model or gguf_path()),
        "--port",
        str(port),
        "--alias",
        MODEL,
        "-t",
        "1",
        "-c",
        "4096",
    ]


@contextlib.contextmanager
def running_llama(log_path, model=None):
    """Yields the process, with its `url` added."""
    port = free_port()
    with open(log_path, "wb") as log:
        process = subprocess.Popen(llama_command(port, model), stdout=log, stderr=log)
    process.url = f"http://127.0.0.1:{port}"
    try:
        wait_until(lambda: httpx.get(f"{process.url}/health").status_code == 200, "llama.cpp", 90)
        yield process
    finally:
        process.kill()
        process.wait()
