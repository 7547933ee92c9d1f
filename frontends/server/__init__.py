"""The HTTP/1.1 server. Inference routes are handled right in the protocol; Starlette serves the rest."""
