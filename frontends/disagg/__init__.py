"""Prefill/decode disaggregation: one lifecycle (`handoff`, `pair`), and dialects that only shape its two legs."""
