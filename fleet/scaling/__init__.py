"""How many replicas a model needs, and where they fit. No I/O: the supervisor and the simulator pass the time in."""
