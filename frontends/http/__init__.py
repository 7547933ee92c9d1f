"""What both sides of the relay share of HTTP: headers, JSON bodies, server-sent events and batched writes."""
