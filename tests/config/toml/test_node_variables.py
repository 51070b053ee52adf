"""A node's `env` table, and the errors in one."""

import pytest

from shoal.config import load_config
from shoal.errors import ConfigError


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ('"A=b"', "write it as a table"),
        ('{ "A=b" = "c" }', "cannot be the name"),
        ("{ A = true }", "a text in quotes"),
        ('{ A = "\\u0000" }', "NUL"),
        ('{ CUDA_VISIBLE_DEVICES = "0" }', "shoal sets CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, env, words):
    (path := tmp_path / "cluster.toml").write_text(f"[nodes.n]\nenv = {env}")
    with pytest.raises(ConfigError, match=f"nodes.n.env: .*{words}"):
        load_config(path)
