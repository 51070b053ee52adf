import json
from textwrap import dedent

import pytest
from typer.testing import CliRunner

from shoal.cli.app import app


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(dedent(text).lstrip("\n"), newline="")
        return tmp_path / name

    return write


@pytest.fixture
def simulate(write):
    """The command's JSON, or with `as_json=False` its text. A trace or a config may be text."""

    def simulate(trace, config, *flags, as_json=True):
        trace = write("trace", trace) if isinstance(trace, str) else trace
        config = write("config.toml", config) if isinstance(config, str) else config
        words = ["simulate", trace, "--config", config, *flags, *["--json"] * as_json]
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if as_json else done.stdout

    return simulate
