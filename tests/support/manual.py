"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def blocks(page, *, exempt):
    """Each as its language and its text."""
    found = _BLOCK.findall(page.read_text())
    return [
        (kind, text)
        for note, kind, text in found
        if kind in ("sh", "python") and exempt == bool(note)
    ]
