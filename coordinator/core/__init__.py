"""The coordinator itself: it joins workers, routing and the frontends' links, and publishes what changes."""
