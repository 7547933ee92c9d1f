"""Reads YAML into a tree that knows its lines."""

import io
import re
from dataclasses import replace
from pathlib import Path

import yaml

from fleet.schema.tree import ConfigNode, SettingsError

_MAX_FILE_BYTES = 4 * 2**20
_MAX_NODES = 200_000  # Aliases let a small file stand for a huge one.
_MAX_DEPTH = 32
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


def read_text(path: Path, name: str) -> str:
    """A small text file, in the encoding that the YAML library finds. `name` stands for it in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise SettingsError(f"{name} is larger than {_MAX_FILE_BYTES // 2**20} MiB")
    try:
        encoding = yaml.reader.Reader(data).encoding
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = "it holds a control character" if error.encoding == "unicode" else "this is not UTF-8 text"
        raise SettingsError(f"{name}:{line}: {problem}; save the file as UTF-8") from None
    return io.TextIOWrapper(io.BytesIO(data), encoding).read().lstrip("\ufeff")


def parse_yaml(text: str, name: str, base: Path, *, numbered: bool = True) -> ConfigNode:
    def where(line: int) -> str:
        return f"{name}:{line + 1}" if numbered else name

    remaining = _MAX_NODES

    def build(node: yaml.Node, depth: int) -> ConfigNode:
        nonlocal remaining
        here = ConfigNode(None, where(node.start_mark.line), base)
        remaining -= 1
        if remaining < 0 or depth > _MAX_DEPTH:
            raise here.error("this is nested or repeated too much")
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise here.error("YAML tags are not supported; quote a value that starts with '!'")
        if isinstance(node, yaml.ScalarNode):
            quoted = node.style is not None
            folded = node.style != "|" and node.end_mark.line > node.start_mark.line
            return here if node.tag == _NULL else replace(here, value=node.value, quoted=quoted, folded=folded)
        if isinstance(node, yaml.SequenceNode):
            return replace(here, value=[build(item, depth + 1) for item in node.value])
        own: dict[str, ConfigNode] = {}
        inherited: dict[str, ConfigNode] = {}
        for key, item in node.value:
            value = replace(build(item, depth + 1), where=where(key.start_mark.line))
            if not isinstance(key, yaml.ScalarNode):
                raise value.error("a key must be a name")
            if key.tag == _MERGE:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise value.error("'<<' takes a map or a list of maps")
                    inherited = {**source.value, **inherited}
            elif key.value in own:
                raise value.error(f"{key.value!r} is set twice; it is also at {own[key.value].where}")
            else:
                own[key.value] = value
        return replace(here, value={**inherited, **own})

    # Text that was copied from a web page may have no-break spaces in its indentation and after its keys.
    text = re.sub(r"(?m)^[ \xa0-]*(?:[\w.-]+:[ \xa0]+)?", lambda match: match[0].replace("\xa0", " "), text)
    # Tabs that mean nothing, before a line's end or a comment, are an error to PyYAML alone.
    text = re.sub(r"(?m)[ \t]*\t[ \t]*(?=$|#)", " ", text)
    text = re.sub(r"(?m)^( *(?:- +)?[\w.-]+:| *-)[ \t]*\t[ \t]*", r"\1 ", text)
    try:
        documents = [build(document, 0) for document in yaml.compose_all(text, Loader=yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark = error.problem_mark or error.context_mark
        problem = re.sub(r"(alias|handle) '.*'", r"\1 (quote a value that starts with '*' or '!')", error.problem or "")
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        elif error.context and error.context_mark:
            problem += f", {error.context} from line {error.context_mark.line + 1}"
        raise SettingsError(f"{where(mark.line if mark else 0)}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise SettingsError(f"{where(line)}: not valid YAML: it holds a control character") from None
    except RecursionError:
        raise SettingsError(f"{name}: this is nested too deeply") from None
    filled = [document for document in documents if document.value is not None]
    if len(filled) > 1:
        raise filled[1].error("a second YAML document starts here; keep all settings in one")
    return filled[0] if filled else ConfigNode(None, where(0), base)
