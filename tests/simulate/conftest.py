"""Fixtures that write traces and configs, and run `shoal simulate` on them."""

import json
from textwrap import dedent

import pytest

from shoal.cli.app import app


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(dedent(text).lstrip("\n"), newline="")
        return tmp_path / name

    return write


@pytest.fixture
def simulate(write, capsys):
    """A function that runs `shoal simulate` and returns its JSON, or text if not `as_json`.

    The trace and the config may each be a path or the file's content.
    """

    def simulate(trace, config, *flags, as_json=True):
        trace = write("trace", trace) if isinstance(trace, str) else trace
        config = write("config.toml", config) if isinstance(config, str) else config
        words = ["simulate", trace, "--config", config, *flags, *["--json"] * as_json]
        code = app(list(map(str, words)), standalone_mode=False)
        output, errors = capsys.readouterr()
        assert not code, errors
        return json.loads(output) if as_json else output

    return simulate
