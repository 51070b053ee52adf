"""Installing completion, and answering the scripts that earlier releases installed."""

import subprocess

import pytest

from shoal.cli.app import run
from shoal.errors import ShoalError

FISH = "_TYPER_COMPLETE_FISH_ACTION"
WORD = "_TYPER_COMPLETE_WORD_TO_COMPLETE"


@pytest.mark.parametrize(
    ("shell", "line", "variables", "code", "answer"),
    [
        ("fish", "shoal wh", {FISH: "get-args"}, 0, "why\tSay why a job is waiting.\n"),
        ("fish", "shoal nodes ", {FISH: "is-args"}, 0, ""),
        ("fish", "shoal simulate ", {FISH: "is-args"}, 1, ""),
        ("zsh", "shoal jobs --state ru", {}, 0, "_arguments '*: :((running))'\n"),
        ("zsh", "shoal up --config ", {}, 0, "_files\n"),
        ("powershell", "shoal jobs --j", {WORD: "--j"}, 0, "--json:::Print JSON. \n"),
    ],
)
def test_answers(monkeypatch, capsys, shell, line, variables, code, answer):
    request = {"_SHOAL_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_ARGS": line}
    for name, value in (request | variables).items():
        monkeypatch.setenv(name, value)
    assert (run([]), capsys.readouterr().out) == (code, answer)


def test_installing_twice_adds_one_line_to_what_the_user_had(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", "/bin/bash"))
    (startup := tmp_path / ".bashrc").write_bytes(b"# caf\xe9")
    assert [run(["--install-completion"]) for _ in range(2)] == [0, 0]
    assert startup.read_bytes().splitlines()[:-1] == [b"# caf\xe9"]
    loaded = subprocess.check_output(["bash", "-c", ". ~/.bashrc; complete -p shoal"], text=True)
    assert "_shoal_completion" in loaded


def test_an_unknown_shell(monkeypatch):
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("csh", "/bin/csh"))
    with pytest.raises(ShoalError, match="no completion for 'csh'"):
        run(["--show-completion"])
