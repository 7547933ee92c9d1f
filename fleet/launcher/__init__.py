"""Presets: a few lines of config become the commands, ports and devices of supervised engines."""
