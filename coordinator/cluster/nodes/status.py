"""What `/status` says about a node's place in its cluster."""

from typing import TYPE_CHECKING, Any

from coordinator.cluster.nodes.claims import node_name
from ipc.addresses import Endpoint

if TYPE_CHECKING:
    from coordinator.cluster.nodes.coordinator import NodeCoordinator


def role(coordinator: "NodeCoordinator") -> str:
    """An acting leader decides because it cannot reach the elected one."""
    return "standby" if coordinator.leader else "acting" if coordinator.election.ahead else "leader"


def status(coordinator: "NodeCoordinator") -> dict[str, Any]:
    election, table, own = coordinator.election, coordinator.table, coordinator.node.id
    deciding = coordinator.leader.peer.node if coordinator.leader else own
    elected = election.ahead[0].node if election.ahead else own
    hosts = {peer.node: "" for peer in election.order} | {node: r.host for node, r in table.reports.items()}
    hosts[own] = election.claim.host
    nodes = [
        {"id": node, "name": node_name(node), "host": host, "linked": node == own or node in table.linked}
        for node, host in sorted(hosts.items())
    ]
    does = f"follows {node_name(deciding)}" if coordinator.leader else "leads" if elected == own else "acts as leader"
    linked = sum(bool(node["linked"]) for node in nodes)
    summary = f"cluster {coordinator.settings.cluster.name}: {node_name(own)} {does}"
    summary += f"; {linked} of {len(nodes)} nodes linked" + "; etcd is unavailable" * bool(election.problem)
    return {
        "name": coordinator.settings.cluster.name,
        "node": own,
        "role": role(coordinator),
        "leader": elected,
        "deciding": deciding,
        "etcd": None if election.membership is None else "unavailable" if election.problem else "connected",
        "degraded": bool(election.problem) or deciding != elected,
        "summary": summary,
        "nodes": nodes,
    }


def warnings(coordinator: "NodeCoordinator") -> list[str]:
    found, ahead, leader = [], coordinator.election.ahead, coordinator.leader
    if ahead and (failure := coordinator.dialer.failures.get(ahead[0])):
        where = f"{node_name(ahead[0].node)} at {Endpoint.of(ahead[0].url).authority}"
        deciding = node_name(leader.peer.node) if leader else "this node"
        found.append(f"the leader, {where}, cannot be reached ({failure}); {deciding} decides meanwhile")
    return found
