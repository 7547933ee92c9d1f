"""Fleets that share workers and one coordinator.

etcd orders the nodes by their arrival, and the first one is the leader. Each node's coordinator follows the first
node ahead of it that answers, and relays its frontends' calls there. While no such node answers, the coordinator
decides by itself, for its own frontends and for the nodes behind it.
"""
