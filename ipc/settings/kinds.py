"""Values for `Meta(extra=...)` that say how a setting's text is read and shown. Its name never decides that."""

from typing import Literal

Kind = Literal["plain", "secret", "url_with_secret", "path", "command", "environment", "file_contents", "size"]

# Never shown, and never empty. `${NAME}` in it is expanded.
SECRET = {"kind": "secret"}
# Shown without its password. `${NAME}` in it is expanded.
URL_WITH_SECRET = {"kind": "url_with_secret"}
# Made absolute, from the place where it was written.
PATH = {"kind": "path"}
# A list of words, or one text that is split as a shell would split it.
COMMAND = {"kind": "command"}
# Another program's variables. Those with a secret's name, such as HF_TOKEN, are secrets.
ENVIRONMENT = {"kind": "environment"}
# Texts by file name, of which only the names are shown.
FILE_CONTENTS = {"kind": "file_contents"}
# Bytes, written with a unit.
SIZE = {"kind": "size"}
