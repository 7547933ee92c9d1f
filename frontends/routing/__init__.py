"""Where requests go: the coordinator's choice over the link, or our own while it is away."""
