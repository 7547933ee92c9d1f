"""The `fleetctl` command. A subcommand is imported only when it is used, so each starts quickly."""

import importlib
import pkgutil

import click

import fleet.cli

_COMMANDS = (
    *("up", "status", "down", "check", "reload", "scale", "systemd", "plan"),
    *("workers", "nodes", "explain", "top", "simulate", "bench"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        present = {module.name for module in pkgutil.iter_modules(fleet.cli.__path__)}
        return [name for name in _COMMANDS if name in present]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(importlib.import_module(f"fleet.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="fleetctl", prog_name="fleetctl")
def main() -> None:
    """Supervise and route self-hosted LLM servers."""
