"""The coordinator's two sockets: the upgrade to a frontend's link, the msgpack calls and the admin routes."""
