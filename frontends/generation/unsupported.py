"""Parameters of OpenAI, vLLM, SGLang, TensorRT-LLM and llama.cpp that would change the answer and are not honoured.

Each passes with a value that asks for nothing. Any parameter that Fleet has never heard of passes too, as
clients and gateways add their own.
"""

from typing import Any

from frontends.generation.fields import Body, Field, invalid

_NOTHING: tuple[Any, ...] = (False, "", [], {})  # False equals 0 too
_FEATURES = """
    audio prediction web_search_options suffix functions documents chat_template prompt_embeds mm_processor_kwargs
    structural_tag json_schema regex ebnf grammar use_beam_search min_new_tokens bad_words bad_token_ids
    allowed_token_ids logits_processors custom_logit_processor no_repeat_ngram_size truncate_prompt_tokens stop_regex
    no_stop_trim lora lora_path lora_request top_a mirostat dynatemp_range dry_multiplier xtc_probability
    return_token_ids return_tokens_as_token_ids return_hidden_states thinking_token_budget
"""
_NEUTRAL: dict[str, tuple[Any, ...]] = dict.fromkeys(_FEATURES.split(), _NOTHING) | {
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "prompt_logprobs": (),
    "length_penalty": (1,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "repeat_penalty": (1,),
    "num_beams": (1,),
    "n_predict": (-1,),
    "max_new_tokens": (),
}
_FIELDS = {name: Field[Any](name, Any, None) for name in (*_NEUTRAL, "best_of")}
_LONGEST_NEUTRAL = 256


def refuse_unsupported(body: Body, n: int) -> None:
    for name in body.raw:
        if (field := _FIELDS.get(name)) is None:
            continue
        neutral = (1, n) if name == "best_of" else _NEUTRAL[name]
        if body.size(field) > _LONGEST_NEUTRAL or body[field] not in neutral:
            message = (
                f"`{name}` is not supported by this model's engine. Leave it out, or use an HTTP engine that has it."
            )
            raise invalid(name, message, "unsupported_parameter")
