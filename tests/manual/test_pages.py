"""Tests of the manual: its examples run, its links resolve, and it covers every command."""

import ast
import re
from pathlib import Path

import pytest
from support.confined import run_inside
from support.manual import PAGES, blocks

from shoal.cli.app import app


@pytest.mark.timeout(600)
def test_the_examples_run():
    run_inside(Path(__file__).with_name("inside_examples.py"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_fragments_are_python(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for language, text in blocks(page, exempt=True):
        if language == "python":
            ast.parse(text)


def test_the_readme_leads_to_every_page_and_every_command_is_in_one():
    readme, manual = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    assert [name for name in app.commands if not re.search(rf"(`|shoal ){name}\b", manual)] == []
