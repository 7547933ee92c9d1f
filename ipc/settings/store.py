"""Where responses and jobs are kept."""

from typing import Annotated

from msgspec import Meta, Struct


class StoreSettings(Struct, frozen=True, kw_only=True):
    url: Annotated[str | None, Meta(description="A postgresql:// URL. Without it, SQLite in `state_dir`.")] = None
