"""Benchmarks of the generators and of KV transfer."""
