"""Decisions: which workers exist and are well, who holds what load, and who gets a request."""
