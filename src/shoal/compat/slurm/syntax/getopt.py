"""The parser of command lines, with the rules of GNU's `getopt_long`.

Python's own `getopt` has no optional values before 3.13, and cannot say where a word came from.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.compat.slurm.messages import UsageError, quoted

_DASH = "[\u2010-\u2015\u2212\ufe58\ufe63\uff0d]"
_DASHES = re.compile(f"-*+{_DASH}(?:-|{_DASH})*")
_SPEC = re.compile(r"(?:(\S),)?([\w|-]+)(=\??)?")


class Flag(NamedTuple):
    """One option of a command. An optional value must be joined to it: `--x=1` or `-x1`."""

    name: str
    short: str = ""
    takes_value: bool = False
    is_value_optional: bool = False
    aliases: tuple[str, ...] = ()


class Given(NamedTuple):
    """One use of an option, under its long name. `value` is None where it has none."""

    name: str
    value: str | None
    place: str = ""  # such as "line 3" or "SBATCH_TIMELIMIT"; empty for the command line


class Parsed(NamedTuple):
    """A command line's options in their order, and its other words."""

    given: list[Given]
    words: list[str]

    def has(self, name: str) -> bool:
        return any(each.name == name for each in self.given)

    def last(self, name: str) -> str | None:
        """Return the value that an option was given last, or None."""
        return next((each.value for each in reversed(self.given) if each.name == name), None)

    def every(self, name: str) -> list[str]:
        """Return all the values of a repeated option."""
        return [each.value for each in self.given if each.name == name and each.value is not None]


def flags(specs: str) -> list[Flag]:
    """Return the flags in a list such as `h,noheader j,jobs=? u,user|users= me`.

    Each is a short name if it has one, its long names, and `=` for a value or `=?` for an optional.
    """
    found = []
    for spec in specs.split():
        match = _SPEC.fullmatch(spec)
        assert match, spec
        name, *aliases = match[2].split("|")
        found.append(Flag(name, match[1] or "", bool(match[3]), match[3] == "=?", tuple(aliases)))
    return found


def parse(
    argv: Sequence[str], known: Sequence[Flag], *, permute: bool = True, places: Sequence[str] = ()
) -> Parsed:
    """Split a command line into options and words, or raise UsageError.

    A long option may be cut to any prefix that only it has. Without `permute`, the options end at
    the first plain word. `places` says where each word of `argv` came from.
    """
    parsed = Parsed([], [])
    left = iter(enumerate(argv))
    for index, word in left:
        place = places[index] if places else ""
        try:
            if word.startswith("--") and word != "--":
                parsed.given.append(Given(*_long(word, known, left), place))
            elif word.startswith("-") and word not in ("-", "--"):
                parsed.given.extend(Given(*each, place) for each in _short(word, known, left))
            else:
                _check_dashes(word)
                if word == "--" or not permute:
                    parsed.words.extend(argv[index + (word == "--") :])
                    break
                parsed.words.append(word)
        except UsageError as error:
            raise UsageError(f"{place}: {error}" if place else str(error)) from None
    return parsed


def _long(
    word: str, known: Sequence[Flag], left: Iterator[tuple[int, str]]
) -> tuple[str, str | None]:
    name, equals, value = word[2:].partition("=")
    by_name = {each: flag for flag in known for each in (flag.name, *flag.aliases)}
    matches = {flag for each, flag in by_name.items() if name and each.startswith(name)}
    if name in by_name:
        matches = {by_name[name]}
    if not matches:
        raise UsageError(f"unrecognized option {quoted(word)}.{_suggestion(name, list(by_name))}")
    if len(matches) > 1:
        choices = " ".join(sorted(f"'--{flag.name}'" for flag in matches))
        raise UsageError(f"option {quoted(word)} is ambiguous; possibilities: {choices}")
    flag = matches.pop()
    if equals and not flag.takes_value:
        raise UsageError(f"option '--{flag.name}' doesn't allow an argument")
    if equals:
        return flag.name, value
    if flag.takes_value and not flag.is_value_optional:
        return flag.name, _next_word(left, f"option '--{flag.name}' requires an argument")
    return flag.name, None


def _short(
    word: str, known: Sequence[Flag], left: Iterator[tuple[int, str]]
) -> Iterator[tuple[str, str | None]]:
    _check_dashes(word)
    by_letter = {flag.short: flag for flag in known}
    for end, letter in enumerate(word[1:], 2):
        if (flag := by_letter.get(letter)) is None:
            raise UsageError(f"invalid option -- {letter!r}, in {quoted(word)}")
        if not flag.takes_value:
            yield flag.name, None
            continue
        if word[end:] or flag.is_value_optional:
            yield flag.name, word[end:] or None
        else:
            yield flag.name, _next_word(left, f"option requires an argument -- {letter!r}")
        return


def _next_word(left: Iterator[tuple[int, str]], complaint: str) -> str:
    for _, word in left:
        return word
    raise UsageError(complaint)


def _check_dashes(word: str) -> None:
    if dashes := _DASHES.match(word):
        rest = word[dashes.end() :]
        meant = ("--" if re.match("[a-z][a-z-]", rest) else "-") + rest
        raise UsageError(
            f"{quoted(word)} begins with a typographic dash, so it is no option. "
            f"Type it with plain hyphens: {meant[:80]}"
        )


def dash_hint(text: str) -> str:
    """Return a sentence to add to an error about `text`, if it has a typographic dash."""
    return " It has a typographic dash: type a plain - instead." if re.search(_DASH, text) else ""


def _suggestion(name: str, names: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name[:80].lower(), names, n=1, cutoff=0.7)
    return dash_hint(name) or (f" Did you mean --{close[0]}?" if close else "")
