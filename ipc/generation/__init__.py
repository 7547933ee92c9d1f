"""How frontends reach generators: the messages, and the two ends of the ZMQ proxy in `fleet.proxy`."""
