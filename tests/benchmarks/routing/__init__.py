"""Benchmarks of routing: what a selection costs, and how well gateways place a trace."""
