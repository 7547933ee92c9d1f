import msgspec
import pytest

from ipc.state_file import StateFile, StateFileError


class Note(msgspec.Struct):
    version: int
    text: str


@pytest.mark.parametrize(("name", "codec"), [("note.json", msgspec.json), ("note.msgpack", msgspec.msgpack)])
@pytest.mark.parametrize("durable", [False, True])
def test_a_value_is_written_privately_in_the_format_that_the_name_says(tmp_path, name, codec, durable):
    file = StateFile(tmp_path / name, Note, version=1, durable=durable)
    assert file.read() is None
    file.write(Note(1, "a"))
    assert file.read() == Note(1, "a")
    assert codec.decode(file.path.read_bytes()) == {"version": 1, "text": "a"}
    assert file.path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [file.path]


@pytest.mark.parametrize(
    ("content", "cause"), [(b'{"version": 1', "truncated"), (b'{"version": 2, "text": ""}', "it has format 2")]
)
def test_an_unusable_file_is_an_error_or_gives_the_default(tmp_path, content, cause):
    file = StateFile(tmp_path / "note.json", Note, version=1)
    file.path.write_bytes(content)
    with pytest.raises(StateFileError, match=cause):
        file.read()
    assert file.read_or(Note(1, "default")) == Note(1, "default")


def test_a_failed_write_leaves_no_partial_file(tmp_path):
    file = StateFile(tmp_path / "note.json", Note)
    file.path.mkdir()
    with pytest.raises(IsADirectoryError):
        file.write(Note(1, "a"))
    assert list(tmp_path.iterdir()) == [file.path]
