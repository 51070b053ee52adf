"""The pages of the manual, and the code blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page, *, exempt):
    """Return the language and the text of a page's shell and Python code blocks.

    With `exempt`, these are the blocks marked "not run". Otherwise they are the rest.
    """
    found = _BLOCK.findall(page.read_text())
    return [
        (kind, text)
        for marker, kind, text in found
        if kind in ("sh", "python") and exempt == bool(marker)
    ]
