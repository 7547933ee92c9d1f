"""The `fleetctl` command. A subcommand is imported only when it is used, so each starts quickly."""

import importlib
import os
import re
import signal
import sys
from typing import Any

import click

_COMMANDS = (
    *("up", "status", "down", "check", "reload", "upgrade", "restart", "scale", "systemd", "plan"),
    *("models", "keys", "usage", "workers", "nodes", "logs", "explain", "top", "simulate", "bench"),
)


def _require_working_directory() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise click.ClickException("the current directory has been deleted; change to one that exists") from None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] == "up":  # Its imports take a while. Signals wait until the supervisor's loop can handle them.
            signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnicodeEncodeError as error:
            # Python reads bytes that are not UTF-8 as lone surrogates, which no message between processes can hold.
            if error.reason != "surrogates not allowed":
                raise
            given = (repr(os.fsencode(word))[1:] for word in sys.argv[1:] if re.search("[\udc80-\udcff]", word))
            culprit = next(given, "a FLEET_ variable, or the name of a directory,")
            raise click.UsageError(f"{culprit} is not valid UTF-8") from None
        except FileNotFoundError:
            _require_working_directory()
            raise

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"fleet.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="fleetctl", prog_name="fleetctl")
def main() -> None:
    """Supervise and route self-hosted LLM servers."""
