"""The README, the changelog and every page under docs/, parsed as Markdown."""

import functools
import re
from collections import Counter

from markdown_it import MarkdownIt

from tests.support.paths import ROOT


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))
        self.tokens = MarkdownIt().enable("table").parse(path.read_text())

    def inline(self, *kinds):
        """The tokens of these kinds inside paragraphs, headings and table cells."""
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    def blocks(self, *languages):
        """Each code block in one of these languages, as its heading, its line number and its text."""
        heading = ""
        for token, following in zip(self.tokens, [*self.tokens[1:], None], strict=True):
            if token.type == "heading_open":
                heading = following.content
            elif token.type == "fence" and token.info in languages:
                yield heading, token.map[0] + 1, token.content

    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self.inline("link_open", "image")]

    def anchors(self):
        """The anchors that GitHub gives the headings."""
        seen = Counter()
        for token, following in zip(self.tokens, self.tokens[1:], strict=False):
            if token.type == "heading_open":
                text = "".join(child.content for child in following.children)
                anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
                yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
                seen[anchor] += 1


@functools.cache
def page(path):
    return Page(ROOT / path)


def pages():
    return [page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
