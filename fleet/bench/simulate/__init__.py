"""Replays traffic through the real router, onto simulated engines, in virtual time."""
