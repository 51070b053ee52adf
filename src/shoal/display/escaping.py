"""Making text safe to print on a terminal, or to open in a spreadsheet."""

import sys

_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if code != 0x09
} | {
    # These break a line, or change the direction of its text.
    code: f"\\u{code:04x}"
    for code in [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
}
# A spreadsheet treats a cell that starts with one of these specially, unless a ' precedes it.
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


def escape_controls(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal cannot act on them.

    Characters that the locale lacks are escaped too, so the result has the width that is printed.
    """
    encoding = sys.stdout.encoding
    return text.translate(_CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)


def spreadsheet_text(text: str) -> str:
    """Return `text` as a printable cell that a spreadsheet will not take for a formula."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text).strip()
    return f"'{printable}" if printable.startswith(_FORMULA_STARTS) else printable
