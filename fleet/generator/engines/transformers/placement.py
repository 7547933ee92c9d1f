"""Which device a generator takes. It imports no runtime."""


def choose_device(named: str | None, accelerator: str | None, count: int, index: int) -> str:
    """The `device` option if there is one. Else the generators take the `count` visible accelerators in turn."""
    if named:
        return named
    return f"{accelerator}:{index % count}" if accelerator and count else "cpu"
