"""Tests of the manual: its examples run, its links resolve, and it agrees with the commands."""

import ast
import re
from pathlib import Path

import pytest
from support.confined import run_inside
from support.manual import PAGES, ROOT, blocks, page_name

from shoal.cli.app import app


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_examples_run():
    run_inside(Path(__file__).with_name("inside_examples.py"))


def links(page):
    return re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere_and_fragments_are_python(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for language, text in blocks(page, exempt=True):
        if language == "python":
            ast.parse(text)


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {(index.parent / path).resolve() for path, _ in links(index)}
    assert set(PAGES) - linked == {ROOT / "README.md", index}


def test_code_names_only_pages_that_exist():
    files = [*ROOT.glob("src/**/*.py"), *filter(Path.is_file, ROOT.glob("examples/*"))]
    named = {path for file in files for path in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_reference_has_every_command_and_every_flag_of_run():
    reference = (ROOT / "docs/reference/commands.md").read_text()
    names = [*app.commands, *flags(app.commands["run"])]
    assert [name for name in names if not re.search(rf"`{name}\b(?!-)", reference)] == []


def flags(command):
    return {flag for each in command.params for flag in each.opts if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_commands_that_a_page_shows_have_the_flags_that_it_gives_them(page):
    for line in re.findall(r"(?m)(?:^|`)shoal ([a-z][^`#\n|;]*)", page.read_text()):
        command, words = app, line.partition(" -- ")[0].split()
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        # Prose also begins with "shoal", and dshell parses its own flags.
        if command is not app and command.name != "dshell":
            assert set(re.findall(r"--[\w-]+", " ".join(words))) <= {"--help", *flags(command)}, (
                line
            )
