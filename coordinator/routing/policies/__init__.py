"""The built-in routing policies, one to a file."""
