"""An hour of mixed traffic on every route, which fails if any process of the fleet grows: `make soak`."""
