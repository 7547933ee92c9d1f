"""How frontends reach generators: the messages, the ZMQ proxy between them, and its two ends."""
