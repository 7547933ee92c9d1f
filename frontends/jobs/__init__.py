"""Videos and images that stay on the worker that made them. The store knows whose each is, and where."""
