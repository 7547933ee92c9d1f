"""More than one machine: etcd, the discovery of engines, and the nodes that share one coordinator."""
