"""The frontend as a process: its parts wired together, its timer, its start and its drain."""
