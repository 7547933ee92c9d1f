"""Gets workers for requests: from the coordinator over the link, or locally while the coordinator is away."""
