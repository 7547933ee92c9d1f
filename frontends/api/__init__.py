"""One `Endpoint` for each API, which knows its requests, its events, its end and its errors. No I/O."""
