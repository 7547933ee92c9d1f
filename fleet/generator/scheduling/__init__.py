"""What to compute next. Nothing here does I/O, reads a clock or calls an engine."""
