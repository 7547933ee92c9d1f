"""The default engine: Llama-family models on onnxruntime, from a graph that is built once and cached."""
