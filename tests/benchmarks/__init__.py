"""The project's own benchmarks, which `make bench` runs. They are not tests, and pytest collects nothing here."""
