"""vLLM's numbered batches over ZMQ, which SGLang and generators send too."""
