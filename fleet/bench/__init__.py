"""What `fleetctl bench` and `fleetctl simulate` run: the load generator, traces and the routing simulator."""
