"""Which worker gets a request, and who waits. No I/O: the coordinator and the simulator drive the same code."""
