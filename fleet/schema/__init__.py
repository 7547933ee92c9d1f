"""Declares every setting, and converts untyped text to those types."""
