"""Environment variables in secrets, and the secrets among other programs' options and variables."""

import os
import re

from fleet.schema.tree import ConfigNode

SECRET_WORDS = "key|keys|token|secret|password|headers"
_SECRET_NAME = re.compile(rf"(.*[_-])?({SECRET_WORDS})", re.IGNORECASE)
_REFERENCE = re.compile(r"\$(?P<escaped>\$?)\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?P<modifier>:?[-+=?][^}]*)?\}")


def looks_secret(name: str) -> bool:
    """Guesses from a name that Fleet does not own. Fleet's own settings declare what they are."""
    return bool(_SECRET_NAME.fullmatch(name))


def expand_variables(text: str, node: ConfigNode, label: str, used: set[str]) -> str:
    """Replaces each `${NAME}` with its value, and adds the name to `used`. `$${NAME}` stands for the text `${NAME}`."""

    def value_of(reference: re.Match[str]) -> str:
        name = reference["name"]
        if reference["escaped"]:
            return reference[0][1:]
        if reference["modifier"]:
            raise node.error(f"{label} takes ${{{name}}} with no default value")
        if not os.environ.get(name, "").strip():
            literal = f"if the secret really holds that text, write $${{{name}}}"
            raise node.error(f"{label} needs the environment variable {name}, which is unset or empty; {literal}")
        used.add(name)
        return os.environ[name]

    if text.startswith("$") and text[1:] in os.environ:
        raise node.error(f"{label} names an environment variable without braces; write ${{{text[1:]}}}")
    return _REFERENCE.sub(value_of, text)
