"""The three places that settings come from: flags, over `FLEET_*` variables, over a file."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from msgspec import Struct, inspect

from fleet.schema.fields import SettingField, alternatives, fields_of
from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode, nearest, overlay
from fleet.settings.yaml_file import parse_yaml, read_text
from ipc.workers import Dialect

PREFIX = "FLEET_"
CONFIG_VARIABLE = "FLEET_CONFIG"


class Flag(NamedTuple):
    """A command-line flag that stands for a setting."""

    setting: str
    metavar: str | None  # None: it takes no value


FLAGS = {
    "http-workers": Flag("http_workers", "N"),
    "host": Flag("host", "HOST"),
    "port": Flag("port", "PORT"),
    "coordinator-host": Flag("coordinator_host", "HOST"),
    "coordinator-port": Flag("coordinator_port", "PORT"),
    "run-dir": Flag("run_dir", "DIR"),
    "state-dir": Flag("state_dir", "DIR"),
    "model": Flag("model", "ID_OR_PATH"),
    "generators": Flag("generators", "N"),
    "engine": Flag("engine", "NAME"),
    "precision": Flag("precision", "int8|fp32"),
    "upstream": Flag("upstreams", "URL"),
    "prefill": Flag("prefill", "URL"),
    "decode": Flag("decode", "URL"),
    "dialect": Flag("dialect", "|".join(get_args(Dialect))),
    "dp-aware": Flag("dp_aware", None),
    "prefill-generators": Flag("prefill_generators", "N"),
    "decode-generators": Flag("decode_generators", "N"),
    "max-local-prefill": Flag("max_local_prefill", "TOKENS"),
    "drain-timeout": Flag("drain_timeout", "SECONDS"),
    "policy": Flag("policy", "NAME"),
    "etcd": Flag("cluster.etcd", "URL"),
    "coordinator-url": Flag("cluster.coordinator_url", "URL"),
    "cluster": Flag("cluster.name", "NAME"),
    "advertise": Flag("cluster.advertise", "HOST"),
    "api-keys-file": Flag("api_keys_file", "FILE"),
    "store": Flag("store.url", "URL"),
    "log-level": Flag("log.level", "LEVEL"),
    "log-format": Flag("log.format", "text|json"),
}


def all_settings() -> Iterator[tuple[str, SettingField]]:
    """Each setting by its dotted name."""
    for name, field in fields_of(Settings).items():
        if field.section:
            yield from ((f"{name}.{inner.name}", inner) for inner in fields_of(field.section).values())
        else:
            yield name, field


def variable_name(name: str) -> str:
    return PREFIX + re.sub(r"[.-]", "_", name).upper()


def variables() -> dict[str, str]:
    """The setting behind each variable."""
    names = {variable_name(name): name for name, _ in all_settings()}
    return names | {variable_name(name): flag.setting for name, flag in FLAGS.items()} | {"FLEET_API_KEY": "api_keys"}


def takes_list(field: SettingField) -> bool:
    return isinstance(alternatives(field.type)[0], inspect.CollectionType)


class Sources(Struct, frozen=True, kw_only=True):
    """A snapshot of the flags, the variables and the file, so that a later edit cannot mix two versions."""

    flags: dict[str, str | tuple[str, ...]] = {}  # by their names in `FLAGS`
    variables: dict[str, str] = {}
    directory: str = "."
    config: str | None = None  # the file, as the user named it
    text: str = ""

    @classmethod
    def gather(cls, flags: Mapping[str, str | tuple[str, ...]], config: str | None) -> "Sources":
        given = {name: value for name, value in os.environ.items() if name.startswith(PREFIX) and value.strip()}
        return cls(flags=dict(flags), variables=given, directory=os.getcwd(), config=config).read_again()

    @property
    def config_path(self) -> Path | None:
        return Path(self.directory, os.path.expanduser(self.config)) if self.config else None

    def read_again(self) -> "Sources":
        text = read_text(self.config_path, str(self.config)) if self.config_path else ""
        return Sources(
            flags=self.flags, variables=self.variables, directory=self.directory, config=self.config, text=text
        )

    def file_tree(self) -> ConfigNode:
        if self.config_path is None:
            return ConfigNode({}, "settings", Path(self.directory))
        tree = parse_yaml(self.text, str(self.config), self.config_path.parent)
        if not isinstance(tree.value, dict | None):
            raise tree.error("the file must be a map of `name: value` lines")
        return replace(tree, value=_with_underscores(tree.value or {}))

    def with_overrides(self, tree: ConfigNode, warnings: list[str]) -> ConfigNode:
        """`tree`, with the variables and then the flags laid over it."""
        settings = dict(all_settings())
        base = Path(self.directory)
        names = variables()
        for variable, text in sorted(self.variables.items()):
            if variable == CONFIG_VARIABLE or _is_service_link(variable, text):
                continue
            if variable in names:
                tree = _put(tree, names[variable], _parse_variable(variable, text, settings[names[variable]], base))
            elif match := nearest(variable.removeprefix(PREFIX), [name.removeprefix(PREFIX) for name in names]):
                warnings.append(f"{variable} is not a setting and is ignored; did you mean {PREFIX}{match}?")
        for name, value in self.flags.items():
            tree = _put(tree, FLAGS[name].setting, ConfigNode(None, f"--{name}", base).with_data(value))
        return tree


def _with_underscores(keys: dict[str, ConfigNode]) -> dict[str, ConfigNode]:
    """The file may spell a setting as its flag is spelt."""
    spellings = {name: flag.setting for name, flag in FLAGS.items() if "." not in flag.setting}
    renamed: dict[str, ConfigNode] = {}
    for key, node in keys.items():
        name = spellings.get(key) or (key.replace("-", "_") if key.replace("-", "_") in fields_of(Settings) else key)
        if name in renamed:
            raise node.error(f"{name!r} is set twice; it is also at {renamed[name].where}")
        renamed[name] = node
    return renamed


def _put(tree: ConfigNode, setting: str, node: ConfigNode) -> ConfigNode:
    for key in reversed(setting.split(".")):
        node = replace(node, value={key: node})
    return overlay(tree, node)


def _is_service_link(variable: str, text: str) -> bool:
    """Kubernetes sets `FLEET_PORT=tcp://...` and the like in every pod beside a Service named fleet."""
    return (variable.endswith("_PORT") and text.startswith("tcp://")) or bool(
        re.search(r"_SERVICE_(HOST|PORT)|_PORT_[0-9]+_TCP", variable)
    )


def _parse_variable(variable: str, text: str, field: SettingField, base: Path) -> ConfigNode:
    text = text.strip()
    here = ConfigNode(None, variable, base)
    if isinstance(alternatives(field.type)[0], inspect.DictType | inspect.StructType):
        return parse_yaml(text, variable, base, numbered=False)
    if not takes_list(field):
        return here.with_data(text)
    if text.startswith("[") and not re.match(r"\[[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]", text):
        return parse_yaml(text, variable, base, numbered=False)
    # In `host:8300,8301` the comma belongs to the address.
    comma = "," if field.name == "api_keys" else r",(?![0-9]+(?:$|[-,/@\s]))"
    return here.with_data([item for item in re.split(rf"\s*(?:{comma}|\s)\s*", text) if item])
