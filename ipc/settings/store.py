"""Where responses and jobs are kept."""

from importlib.util import find_spec
from typing import Annotated

from msgspec import Meta, Struct

from ipc.settings.kinds import URL_WITH_SECRET


class StoreSettings(Struct, frozen=True, kw_only=True):
    """The `store` section."""

    url: Annotated[
        str | None,
        Meta(
            description="A postgresql:// URL. Needs the `postgres` extra. Without it, SQLite is used.",
            extra=URL_WITH_SECRET,
        ),
    ] = None
    retention_days: Annotated[float, Meta(gt=0, le=36500, description="Days that a response or a job is kept.")] = 30
    max_bytes: Annotated[
        int, Meta(ge=2**16, description="Stored responses and jobs, in bytes. Beyond it, the oldest are deleted.")
    ] = 2**30

    def __post_init__(self) -> None:
        # No message quotes the URL, which may hold a password.
        if self.url is None:
            return
        if not self.url.startswith(("postgresql://", "postgres://")):
            raise ValueError("the URL must start with postgresql://; leave it out to use SQLite in the state directory")
        if self.url.partition("?")[0].count("@") > 1:  # The rest of the password would be logged as a host name.
            raise ValueError("the URL has more than one @; write an @ in the password as %40")
        if find_spec("psycopg") is None:
            raise ValueError("the URL needs the PostgreSQL client: in a clone of Fleet, run pip install '.[postgres]'")
