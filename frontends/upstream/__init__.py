"""The HTTP/1.1 client that carries legs to engines. It is our own because it is the measured hot path."""
