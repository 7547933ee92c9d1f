"""What the `sim` engine answers for a tiny model."""

from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation


def sim_oracle(model):
    """Returns `(is a chat, prompt, tokens) -> the right text`."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def oracle(chat, prompt, tokens):
        text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n" if chat else prompt
        return tokenizer.decode(continuation(model, tokenizer.encode(text).ids, tokens))

    return oracle
