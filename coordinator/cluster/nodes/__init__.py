"""Fleets that share workers and one coordinator.

etcd keeps the nodes in a order, in the order of their arrival, and the first one is the leader. Each node's
coordinator follows the first node ahead of it that answers, and relays its frontends' links there. While none
answers it decides by itself, for its own frontends and for the nodes behind it.
"""
