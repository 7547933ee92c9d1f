"""The coordinator's two sockets: the frontends' link, the msgpack calls and the admin routes."""
