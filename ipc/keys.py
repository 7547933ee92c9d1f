"""What an API key may do. Keys from the settings and keys that are added at run time have the same rules."""

from datetime import UTC, date, datetime, timedelta
from hashlib import sha256
from math import inf
from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0, lt=2**53)]
KeyName = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{1,64}$")]


class KeyLimits(Struct, frozen=True, kw_only=True):
    """The limits of one API key that admission applies."""

    max_in_flight: Annotated[Count | None, Meta(description="This key's requests in flight.")] = None
    requests_per_minute: Annotated[Count | None, Meta(description="Its requests in any minute.")] = None
    tokens_per_minute: Annotated[Count | None, Meta(description="Its prompt and output tokens in any minute.")] = None
    tokens_per_day: Annotated[Count | None, Meta(description="Its prompt and output tokens in a day, in UTC.")] = None
    tokens_per_month: Annotated[Count | None, Meta(description="The same in a calendar month.")] = None


class KeyRules(KeyLimits, frozen=True, kw_only=True):
    """Those limits, and the rules that frontends apply."""

    models: Annotated[
        Annotated[tuple[str, ...], Meta(min_length=1)] | None,
        Meta(description="The only models and aliases that it may use. By default, all."),
    ] = None
    expires: Annotated[
        str | None, Meta(description="Its last day in UTC, as `2027-06-30`, or its end as `2027-06-30T12:00+02:00`.")
    ] = None
    priority: Annotated[
        Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None,
        Meta(description="The most urgent `priority` of its requests. Lower is more urgent, and 0 is the default."),
    ] = None

    def __post_init__(self) -> None:
        _ = self.expires_at

    @property
    def limits(self) -> KeyLimits:
        return KeyLimits(**{name: getattr(self, name) for name in KeyLimits.__struct_fields__})

    @property
    def expires_at(self) -> float:
        """In Unix time. Raises `ValueError`."""
        if self.expires is None:
            return inf
        try:
            end = datetime.fromisoformat(self.expires)
        except ValueError:
            raise ValueError(f"write `expires` as 2027-06-30 or 2027-06-30T12:00Z, not {self.expires[:40]!r}") from None
        is_whole_day = len(self.expires) <= len(date.max.isoformat())
        return end.replace(tzinfo=end.tzinfo or UTC).timestamp() + timedelta(days=is_whole_day).total_seconds()


class ApiKey(Struct, frozen=True, kw_only=True):
    """A key that clients may send, without its secret."""

    name: str  # stands for the key in limits, logs, usage and stored state
    digest: bytes
    rules: KeyRules = KeyRules()
    created_at: float | None = None  # of a key that was added at run time


class AddedKeys(Struct, frozen=True, kw_only=True):
    """The keys that were added at run time, and are not revoked."""

    keys: tuple[ApiKey, ...] = ()
    # A key has been added at some time, so revoking the last one does not open the fleet to everyone.
    are_required: bool = False


class Allowance(Struct, frozen=True):
    """What is left of a key's tokens for a day or a month."""

    limit: str  # in words
    tokens: int
    resets_at: float  # Unix time


def digest_of(secret: bytes) -> bytes:
    return sha256(secret).digest()


def utc_text(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M UTC")
