"""What the router learns from finished requests: speeds, cache sizes and the weight of decode in a score."""
