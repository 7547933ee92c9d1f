"""The process that passes ZMQ messages between all frontends and all generators."""
