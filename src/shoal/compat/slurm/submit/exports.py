"""`--export`: which of the submitter's variables a job gets."""

import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from shoal.compat.slurm import messages
from shoal.compat.slurm.messages import UsageError
from shoal.protocol import inheritance

_LOGIN_SECONDS = 20
_ENTRY = re.compile(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""")
# People set these before they submit. They are torchrun's only under torchrun.
_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")


class Export(NamedTuple):
    """A value of `--export`. A variable that is named without a value has None."""

    base: str = "ALL"  # or NONE for a login environment, or NIL for nothing
    named: tuple[tuple[str, str | None], ...] = ()


def parse_export(text: str) -> Export:
    entries = [entry.strip() for entry in _ENTRY.findall(text)]
    bases = {entry.upper() for entry in entries} & {"ALL", "NONE", "NIL"}
    if len(bases) > 1:
        raise UsageError(f"{' and '.join(sorted(bases))} exclude each other.")
    named = []
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if has_value and not name:
            raise UsageError(f"{messages.quoted(entry)} names no variable. Write NAME=VALUE.")
        if name and entry.upper() not in bases:
            named.append((name, value if has_value else None))
    return Export(bases.pop() if bases else "NONE", tuple(named))


def read_export_file(name: str) -> Export:
    """Read `--export-file`: a path or a descriptor, with a NUL after each NAME=VALUE."""
    try:
        with open(int(name) if re.fullmatch("[0-9]{1,4}", name) else name, "rb") as file:
            return Export("NIL", tuple(_variables_in(file.read(4 << 20)).items()))
    except OSError as error:
        raise UsageError(f"cannot read --export-file {name}: {error.strerror}.") from None


def exported(export: Export, submitter: Mapping[str, str]) -> dict[str, str]:
    """Return a new job's environment. What describes the submitter's own job is left out."""
    own = inheritance.inheritable(submitter)
    if export.base != "ALL":
        own = {name: value for name, value in own.items() if name.startswith("SLURM_")}
    elif "TORCHELASTIC_RUN_ID" not in submitter:
        own |= {name: submitter[name] for name in _RENDEZVOUS if name in submitter}
    if export.base == "NONE":
        own = _login_environment(submitter) | own
    return own | named_variables(export, submitter)


def named_variables(export: Export, submitter: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `--export` names, without those that have no value anywhere."""
    found = {name: submitter.get(name) if value is None else value for name, value in export.named}
    return {name: value for name, value in found.items() if value is not None}


def _login_environment(submitter: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a new login shell here, with Slurm's commands on its PATH."""
    import subprocess
    import tempfile

    kept = ("HOME", "USER", "LOGNAME", "SHELL")
    variables = {name: submitter[name] for name in kept if name in submitter}
    variables["PATH"] = "/usr/local/bin:/usr/bin:/bin"
    # A file and not a pipe, which a program that the profile starts could hold open.
    with tempfile.NamedTemporaryFile() as file:
        try:
            subprocess.run(
                [variables.get("SHELL") or "/bin/sh", "-l"],
                input=os.fsencode(f"/usr/bin/env -0 > '{file.name}'\n"),
                env=variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_LOGIN_SECONDS,
                start_new_session=True,
                check=True,
            )
        except (OSError, subprocess.SubprocessError):
            messages.warn("your login shell failed, so the job gets only HOME, USER and a PATH.")
        variables |= _variables_in(file.read())
    if os.path.isfile(sys.argv[0]):
        variables["PATH"] = f"{os.path.dirname(os.path.abspath(sys.argv[0]))}:{variables['PATH']}"
    return variables


def _variables_in(data: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in os.fsdecode(data).split("\0"))
    return {name: value for name, has_value, value in entries if name and has_value}
