"""HTTP and socket helpers that the rest of the coordinator shares."""
