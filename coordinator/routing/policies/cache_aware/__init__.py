"""The default policy: its scoring, its shortlist for large pools and its slow start for new workers."""

from coordinator.routing.policies.cache_aware.policy import CacheAware

__all__ = ["CacheAware"]
