"""KV transfer from a prefill generator to a decode generator: one path, over pluggable transports."""
