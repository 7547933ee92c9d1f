"""What workers say that their caches hold, fed into the router's index."""
