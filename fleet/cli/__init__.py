"""`fleetctl`: one command per file."""
