"""The look of `fleetctl`'s tables."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ipc.logs import printable

_STYLES = {"healthy": "green", "ready": "green", "unhealthy": "bold red", "backoff": "bold red"}
_STYLES |= {"failed": "bold red", "unavailable": "bold red", "unloaded": "dim", "sleeping": "dim", "stopped": "dim"}


def plain(value: object, style: str = "") -> Text:
    """Text with no markup and no control codes, which an engine could put in a name or a message."""
    return Text("-" if value is None else printable(str(value)), style)


def show(parts: Iterable[RenderableType]) -> None:
    """Prints each on lines of its own. Only a terminal's width cuts a table: a script must get its ids whole."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    for part in parts:
        console.print(part, soft_wrap=not isinstance(part, Table))


def state_text(state: str) -> Text:
    return plain(state, _STYLES.get(state, "yellow"))


def new_table(*headings: str, wrap: bool = False) -> Table:
    """A heading that starts with `>` marks numbers. The last column is cut to the room that is left, or wraps."""
    table = Table(box=None, pad_edge=False, header_style="bold dim", expand=not wrap)
    for heading in headings[:-1]:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", no_wrap=True)
    table.add_column(headings[-1], no_wrap=not wrap, ratio=None if wrap else 1)
    return table
