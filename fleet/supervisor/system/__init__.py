"""The supervisor's I/O: processes, pipes, sockets, locks and systemd."""
