"""The generator: the worker process that runs a model, with its scheduler, engines and KV transports."""
