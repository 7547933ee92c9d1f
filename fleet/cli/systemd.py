"""`fleetctl systemd`."""

import grp
import os
import pwd
import re
import stat
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import click

import fleet
from fleet.cli.options import settings_errors_as_exit, settings_options
from fleet.deploy.systemd import render_unit
from fleet.schema.fields import paths_in
from fleet.settings.load import LoadedSettings, load, model_source
from fleet.settings.sources import CONFIG_VARIABLE, FLAGS, Sources, all_settings
from fleet.supervisor.planner.installed import engine_dirs, find_programs, missing_programs, policy_dirs
from ipc.logs import printable

_GPU_GROUPS = ("video", "render")


def _unit_word(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,30}", value):
        raise click.BadParameter("use up to 31 letters, digits, '-' and '_', starting with a letter")
    return value


@click.command()
@click.option("--name", default="fleet", show_default=True, callback=_unit_word, help="The unit's name.")
@click.option("--user", default="fleet", show_default=True, callback=_unit_word, help="The user that it runs as.")
@settings_options
def systemd(sources: Sources, name: str, user: str) -> None:
    """Print a systemd unit that runs `up` with these flags."""
    if user == "root":
        raise click.BadParameter("Fleet needs no privileges; name another user", param_hint="--user")
    if re.search(r"@|password=", str(sources.flags.get("store", ""))):
        raise click.UsageError("every user can read a unit: put the store's URL in the config file, not in --store")
    with settings_errors_as_exit():
        loaded = load(sources)
    settings = loaded.settings
    program = _program()
    config = ["-c", os.path.normpath(sources.config_path)] if sources.config_path else []
    # The reload command must find the fleet even when the file is broken.
    run_dir = settings.run_dir or f"/run/{name}/{settings.port}"
    flags = [*_flags(loaded, sources), *([] if settings.run_dir else ["--run-dir", run_dir])]
    engines = [path for entry in settings.engines for path in find_programs(entry).values() if path]
    # The interpreter of a virtual environment is a link, often to a folder in someone's home.
    interpreters = [sys.executable, *(os.path.join(os.path.dirname(path), "python3") for path in engines)]
    programs = [*program, fleet.__file__, *engines, *map(os.path.realpath, (*engines, *interpreters))]
    for note in _notes(loaded, sources, name, user, programs):
        click.echo(f"Note: {printable(note)}", err=True)
    unit = render_unit(
        name=name,
        user=user,
        groups=[group.gr_name for group in grp.getgrall() if group.gr_name in _GPU_GROUPS],
        start=[*program, "up", *config, *flags],
        reload=[*program, "reload", "--run-dir", run_dir],
        working_dir=sources.directory if _relies_on_directory(loaded, sources) else None,
        program_dirs=_dirs_on_path(engines),
        readable=[*programs, *config[1:], *_files(loaded)],
        writable=[path for path in (settings.run_dir, settings.state_dir) if path],
        low_port=any(0 < port < 1024 for port in (settings.port, settings.coordinator_port)),
        drain_timeout=settings.drain_timeout,
    )
    click.echo(unit, nl=False)


def _program() -> list[str]:
    script = Path(sysconfig.get_path("scripts"), "fleetctl")
    return [str(script if script.exists() else Path(sys.argv[0]).absolute())]


def _flags(loaded: LoadedSettings, sources: Sources) -> Iterator[str]:
    fields = dict(all_settings())
    for name, given in sources.flags.items():
        if fields[FLAGS[name].setting].kind == "path":
            given = getattr(loaded.settings, FLAGS[name].setting)
        for value in [given] if isinstance(given, str) else given:
            yield from [f"--{name}", value] if FLAGS[name].metavar else [f"--{name}"]


def _relies_on_directory(loaded: LoadedSettings, sources: Sources) -> bool:
    """Whether a relative path must stay as it was written: a model's name, an engine's program or a plug-in."""
    if sources.directory in policy_dirs(loaded) + engine_dirs(loaded.groups):
        return True
    programs = [name for entry in loaded.settings.engines if not entry.working_dir for name in find_programs(entry)]
    if any("/" in program and not os.path.isabs(program) for program in programs):
        return True
    return "model" in sources.flags and model_source(loaded) != loaded.settings.model


def _dirs_on_path(programs: list[str]) -> list[str]:
    """The folders of our PATH that hold these programs, in PATH's order, so that each name finds the same file."""
    needed = set(map(os.path.dirname, programs))
    return [folder for folder in map(os.path.abspath, os.get_exec_path()) if folder in needed]


def _files(loaded: LoadedSettings) -> Iterator[str]:
    settings = loaded.settings
    yield from (model_source(loaded), *settings.tokenizers.values(), *paths_in(settings))
    for group in loaded.groups:
        yield from group.adapters.values()
        if group.embedded:
            yield group.node.find("model").folder_or_id(group.embedded.model)
    for entry in settings.engines:
        yield from (*entry.wrapper, *entry.command, *entry.env.values())


def _notes(loaded: LoadedSettings, sources: Sources, name: str, user: str, programs: list[str]) -> Iterator[str]:
    """What the operator must do before the unit can start."""
    try:
        uid = pwd.getpwnam(user).pw_uid
    except KeyError:
        uid = None
        yield f"create the unit's user with: useradd --system --no-create-home --shell /usr/sbin/nologin {user}"
    if variables := sorted({*sources.variables, *loaded.secret_variables} - {CONFIG_VARIABLE}):
        yield f"the unit does not inherit {', '.join(variables)}; put them in /etc/{name}/environment"
    for error in missing_programs(loaded.groups):
        yield f"{error}; activate its environment and make the unit again, or give the program's whole path"
    for folder in sorted({folder for program in programs for folder in Path(program).parents if folder.is_dir()}):
        info = folder.stat()
        if info.st_uid != uid and not info.st_mode & stat.S_IXOTH:
            yield f"the unit runs a program under {folder}, which is closed to other users; let {user} enter it"
