"""Completion in shells: the scripts that users install, and the answers to those scripts.

Installed scripts outlive a release, so the variables in which they ask must keep their names.
"""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import click
import shellingham
from click.shell_completion import ShellComplete, split_arg_string

from shoal.errors import ShoalError

_LINE = "_TYPER_COMPLETE_ARGS"
_FISH_ACTION = "_TYPER_COMPLETE_FISH_ACTION"
_ASK_FISH = f"env _SHOAL_COMPLETE=complete_fish {_LINE}=(commandline -cp) {_FISH_ACTION}="


class _Shell(NamedTuple):
    script: str
    path: str  # of the installed script, from the home directory
    startup_file: str | None = None
    startup_line: str = ""  # what makes the shell load the script at {path}


_POWERSHELL = _Shell(
    f"""Register-ArgumentCompleter -Native -CommandName shoal -ScriptBlock {{
    param($word, $line)
    env _SHOAL_COMPLETE=complete_powershell "{_LINE}=$line" `
        "_TYPER_COMPLETE_WORD_TO_COMPLETE=$word" shoal | ForEach-Object {{ ($_ -split ":::")[0] }}
}}""",
    ".config/powershell/shoal.ps1",
    ".config/powershell/Microsoft.PowerShell_profile.ps1",
    ". '{path}'",
)
_SHELLS = {
    "bash": _Shell(
        """_shoal_completion() {
    local IFS=$'\\n'
    COMPREPLY=($(env COMP_WORDS="${COMP_WORDS[*]}" COMP_CWORD=$COMP_CWORD \\
        _SHOAL_COMPLETE=complete_bash "$1"))
}
complete -o default -F _shoal_completion shoal""",
        ".bash_completions/shoal.sh",
        ".bashrc",
        "source '{path}'",
    ),
    "zsh": _Shell(
        f"""#compdef shoal
_shoal_completion() {{
    eval $(env {_LINE}="${{words[1,$CURRENT]}}" _SHOAL_COMPLETE=complete_zsh shoal)
}}
compdef _shoal_completion shoal
# zsh loads the installed script at the first Tab, which needs an answer too.
if [[ $funcstack[1] == _shoal ]]; then _shoal_completion; fi""",
        ".zfunc/_shoal",
        ".zshrc",
        "fpath+=~/.zfunc; autoload -Uz compinit; compinit",
    ),
    "fish": _Shell(
        f'complete --command shoal --no-files --arguments "({_ASK_FISH}get-args shoal)" '
        f'--condition "{_ASK_FISH}is-args shoal"',
        ".config/fish/completions/shoal.fish",
    ),
    "powershell": _POWERSHELL,
    "pwsh": _POWERSHELL,
}


def show() -> None:
    print(_shell(_current_shell()).script)


def install() -> None:
    """Write the current shell's script, and make the shell load it when it starts."""
    shell = _shell(name := _current_shell())
    path = Path.home() / shell.path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(shell.script + "\n")
    if shell.startup_file is not None:
        line = os.fsencode(shell.startup_line.format(path=path))
        with (Path.home() / shell.startup_file).open("a+b") as startup:
            startup.seek(0)
            if line not in startup.read():
                startup.write(b"\n" + line + b"\n")
    print(f"{name} completion installed in {path}")
    print("Completion will take effect once you restart the terminal")


def answer(app: click.Command, request: str) -> int:
    """Print a script for a request such as "source_bash", or words for "complete_bash"."""
    action, _, name = request.partition("_")
    shell = _shell(name)
    if action == "source":
        print(shell.script)
        return 0
    items = ShellComplete(app, {}, "shoal", "").get_completions(*_typed_words(name))
    found = {item.value: item.help or "" for item in items if item.type == "plain"}
    if name == "zsh":
        described = " ".join(_for_zsh(word, text) for word, text in found.items())
        print(f"_arguments {shlex.quote(f'*: :(({described}))')}" if found else "_files")
    elif name == "fish" and os.environ.get(_FISH_ACTION) == "is-args":
        return 0 if found else 1  # fish then offers files
    else:
        layout = {"bash": "{0}", "fish": "{0}\t{1}"}.get(name, "{0}:::{1} ")
        for word, text in found.items():
            print(layout.format(word, text))
    return 0


def _for_zsh(word: str, text: str) -> str:
    """Return an entry of the list that zsh's `_arguments` evaluates, in which a colon is syntax."""
    return f"{word}\\:{shlex.quote(text.replace(':', ','))}" if text else word


def _typed_words(shell: str) -> tuple[list[str], str]:
    """Return the whole words after `shoal`, and the word that is being typed."""
    if shell == "bash":
        words = split_arg_string(os.environ.get("COMP_WORDS", ""))
        position = int(os.environ.get("COMP_CWORD", 0))
        return words[1:position], "".join(words[position : position + 1])
    line = os.environ.get(_LINE, "")
    words = split_arg_string(line)[1:]
    is_word_begun = os.environ.get("_TYPER_COMPLETE_WORD_TO_COMPLETE", not line.endswith(" "))
    return (words[:-1], words[-1]) if words and is_word_begun else (words, "")


def _current_shell() -> str:
    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return Path(os.environ.get("SHELL", "")).name


def _shell(name: str) -> _Shell:
    if name not in _SHELLS:
        raise ShoalError(f"there is no completion for {name!r}. Use bash, zsh, fish or pwsh.")
    return _SHELLS[name]
