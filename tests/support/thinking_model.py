"""SmolLM2, made into a reasoning model: its turn starts in `<think>`, and it writes `</think>` in place of a colon."""

import json
import shutil
from pathlib import Path

from tests.support.real_engines import model_path

TEMPLATE = """\
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{%- if message.role == "assistant" -%}
<think>{{ message.reasoning_content or "" }}</think>
{%- else -%}
{{ "\\n" }}
{%- endif -%}
{{ message.content }}<|im_end|>{{ "\\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}
<|im_start|>assistant<think>
{%- endif -%}
"""
_RENAMED = {"<repo_name>": "<think>", "<reponame>": "</think>"}


def write_thinking_model(folder):
    from safetensors.torch import load_file, save_file

    shutil.copytree(model_path(), folder, ignore=shutil.ignore_patterns("*.safetensors", "*.jinja", "vocab.json"))
    tokenizer = _edit(folder / "tokenizer.json", _with_markers)
    _edit(folder / "tokenizer_config.json", _with_template)
    vocabulary = tokenizer["model"]["vocab"]
    tensors = load_file(Path(model_path(), "model.safetensors"))
    embeddings = tensors["model.embed_tokens.weight"]  # The output layer shares these weights.
    embeddings[vocabulary["<think>"]] = embeddings[vocabulary["Ċ"]] * 0.8
    swapped = [vocabulary["</think>"], vocabulary[":"]]
    embeddings[swapped] = embeddings[swapped[::-1]]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _edit(path, change):
    text = path.read_text()
    for old, new in _RENAMED.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    document = change(json.loads(text))
    path.chmod(0o644)
    path.write_text(json.dumps(document))
    return document


def _with_markers(tokenizer):
    for token in tokenizer["added_tokens"]:
        token["special"] &= token["content"] not in _RENAMED.values()
    return tokenizer


def _with_template(config):
    _with_markers({"added_tokens": config["added_tokens_decoder"].values()})
    # GPT-2's tokenizer class drops the rule for digits in tokenizer.json, and then splits "\n\n1" unlike the model.
    return config | {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
