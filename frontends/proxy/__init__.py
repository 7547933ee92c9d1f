"""One request's lifecycle: select a worker, send, relay the reply, and retry or resume after a failure."""
