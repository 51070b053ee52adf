"""What Slurm's commands keep of a job beyond its spec. It is stored in the job's annotations."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from msgspec import Struct, to_builtins

from shoal.protocol.codec import decode
from shoal.records.batch import PUBLIC

# The names of these keys and of the fields are a stored format: add to them, and change none.
_PUBLIC_KEY = f"{PUBLIC}slurm.1"
_PRIVATE_KEY = "slurm.1"
_PUBLIC_FIELDS = frozenset(["partition", "account", "qos", "tasks", "cpus_per_task", "memory"])


class Details(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job's options that only Slurm's commands use. Other users see `_PUBLIC_FIELDS` alone."""

    partition: str = ""
    account: str = ""
    qos: str = ""
    tasks: tuple[int, ...] = ()  # on each node; empty means one on each
    cpus_per_task: int = 1
    memory: str = ""  # as it was asked for, in the form that `squeue` shows
    comment: str = ""
    wckey: str = ""
    command: str = ""  # the script's path at submission
    stdin: str = ""  # these three are file name patterns; empty means the default
    stdout: str = ""
    stderr: str = ""
    appends: bool = False
    is_unnamed: bool = False  # the script came from stdin, and no --job-name was given
    # The variables that the submission decides, such as SLURM_SUBMIT_DIR and SLURM_NTASKS.
    variables: dict[str, str] = {}

    def to_annotations(self) -> dict[str, str]:
        fields = to_builtins(self)
        public = {name: fields.pop(name) for name in sorted(_PUBLIC_FIELDS) if name in fields}
        return {_PUBLIC_KEY: json.dumps(public), _PRIVATE_KEY: json.dumps(fields)}

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> Self:
        """Return a job's details, or the defaults if it was not submitted by Slurm's commands."""
        parts = [annotations.get(key, "")[1:-1] for key in (_PUBLIC_KEY, _PRIVATE_KEY)]
        if any(parts):
            with suppress(ValueError):  # anyone may submit any annotations
                return decode(f"{{{','.join(filter(None, parts))}}}", cls)
        return cls()
