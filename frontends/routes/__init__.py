"""The routes off the hot path, which Starlette serves, and what their handlers share."""
