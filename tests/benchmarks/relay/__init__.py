"""What a gateway spends on relaying: CPU per request and per event, and memory per open stream."""
