"""Settings for more than one machine."""

from typing import Annotated

from msgspec import Meta, Struct


class ClusterSettings(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="The cluster's name in etcd.")] = "default"


class LinkSettings(Struct, frozen=True, kw_only=True):
    """How a frontend reaches the coordinator that decides."""
