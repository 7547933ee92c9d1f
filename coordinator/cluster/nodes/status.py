"""What `/status` says about a node's place in its cluster."""

from typing import Any

from coordinator.cluster.nodes.claims import node_name
from coordinator.cluster.nodes.node import Node


def cluster_status(node: Node) -> dict[str, Any]:
    election = node.election
    name = node.coordinator.settings.cluster.name
    deciding = node.leader.peer.node if node.leader else node.id
    elected = election.ahead[0].node if election.ahead else node.id
    hosts = {peer.node: "" for peer in election.order}
    hosts |= {number: state.host for number, state in node.table.nodes.items()}
    hosts[node.id] = election.claim.host
    linked = node.table.linked | {node.id}
    activity = {"standby": f"follows {node_name(deciding)}", "leader": "leads", "acting": "acts as leader"}[node.role]
    summary = f"cluster {name}: {node_name(node.id)} {activity}; {len(linked)} of {len(hosts)} nodes linked"
    etcd = "connected" if election.membership else None
    if election.problem:
        etcd = "unavailable"
        summary += "; etcd is unavailable"
    return {
        "name": name,
        "node": node.id,
        "role": node.role,
        "leader": elected,
        "deciding": deciding,
        "etcd": etcd,
        "degraded": bool(election.problem) or deciding != elected,
        "summary": summary,
        "nodes": [
            {"id": number, "name": node_name(number), "host": host, "linked": number in linked}
            for number, host in sorted(hosts.items())
        ],
    }
