"""The process behind `fleetctl up`. It owns the listeners and every child, and never touches a request."""
