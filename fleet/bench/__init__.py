"""Benchmarks, the load generator and the routing simulator."""
