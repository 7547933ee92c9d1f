"""The control socket, on which `fleetctl` calls a running supervisor."""
