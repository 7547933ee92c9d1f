"""Any causal model that transformers loads without remote code. It needs the `transformers` extra."""
