"""Sends requests to workers. The HTTP/1.1 client is Fleet's own, because it is the measured hot path."""
