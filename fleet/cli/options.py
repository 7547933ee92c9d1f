"""The flags of the commands that read the settings."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import click

from fleet.schema.tree import SettingsError
from fleet.settings.sources import CONFIG_VARIABLE, FLAGS, Sources, all_settings, takes_list


class BadSettings(click.ClickException):
    """Exits with code 2, on which systemd does not restart the unit."""

    exit_code = 2


@contextlib.contextmanager
def settings_errors_as_exit() -> Iterator[None]:
    """An operator's mistake gets one line rather than a traceback."""
    try:
        yield
    except SettingsError as error:
        raise BadSettings(str(error)) from None


def settings_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `-c` and a flag per common setting, and passes the command their `sources`."""

    @functools.wraps(command)
    def gathered(*args: Any, config: str | None, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name.replace("-", "_")) for name in FLAGS}
        flags = {name: "true" if value is True else value for name, value in given.items() if value or value == ""}
        with settings_errors_as_exit():
            sources = Sources.gather(flags, config)
        return command(*args, sources=sources, **kwargs)

    settings = dict(all_settings())
    decorated: Callable[..., Any] = gathered
    for name, flag in reversed(FLAGS.items()):
        field = settings[flag.setting]
        note = " Repeatable." if takes_list(field) else f" [default: {field.default}]" if field.default else ""
        option = click.option(
            f"--{name}",
            metavar=flag.metavar,
            is_flag=flag.metavar is None,
            multiple=takes_list(field),
            help=field.description.replace("`", "") + note,
        )
        decorated = option(decorated)
    return click.option("-c", "--config", metavar="FILE", envvar=CONFIG_VARIABLE, help="A YAML file of settings.")(
        decorated
    )
