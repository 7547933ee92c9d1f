"""The tasks other than generating text. Each has a `TaskRunner`, which `TaskCore` connects to the proxy."""
