"""Noticing a peer whose machine has vanished, and so has closed nothing."""

import socket


def keep_alive(connection: socket.socket, *, idle: int, interval: int, timeout: int) -> None:
    """Probes every `interval` seconds after `idle` of silence, and fails the connection after `timeout`."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout * 1000)
