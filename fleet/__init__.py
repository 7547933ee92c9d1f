"""What the operator runs: the CLI, settings, the supervisor, generators and benchmarks."""
