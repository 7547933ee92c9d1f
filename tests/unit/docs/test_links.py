"""Every link in the manual leads somewhere, the index leads to every page, and the changelog is current."""

import tomllib
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.manual import page, pages
from tests.support.paths import ROOT


def local_links(source):
    """Each link into the repository, with the file and the anchor that it names."""
    for link in source.links():
        url = urlsplit(link)
        if not url.scheme:
            target = (source.path.parent / unquote(url.path)).resolve() if url.path else source.path
            yield link, target, url.fragment


@pytest.mark.parametrize("source", pages(), ids=lambda source: source.name)
def test_links_and_anchors_resolve(source):
    broken = [
        link
        for link, target, anchor in local_links(source)
        if not target.exists() or (anchor and anchor not in page(target).anchors())
    ]
    assert broken == []


def test_the_index_links_to_every_page():
    index = page("docs/README.md")
    linked = {index.path, *(target for _, target, _ in local_links(index))}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (ROOT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {version}\n")
