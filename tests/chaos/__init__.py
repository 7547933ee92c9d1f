"""A seeded storm of reloads, kills and freezes under load: `make chaos`."""
