"""Between text and token ids: a model's files, its chat template, and decoding one token at a time."""
