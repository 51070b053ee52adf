"""`scancel`: cancels jobs and steps, or sends them a signal."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator

from shoal.client.remote import api_path
from shoal.compat.slurm import messages
from shoal.compat.slurm.listing import jobs, states
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.listing.options import read_options
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import ids
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.errors import Forbidden, InvalidArgument, NotFound
from shoal.protocol.control import MAX_NAMED_JOBS, Cancelled, Selection
from shoal.records.arrays import base_id, element_id
from shoal.records.batch import SignalTarget
from shoal.records.jobs import JobState
from shoal.util.signals import parse_signal

_USAGE = """
Usage: scancel [OPTIONS] [JOB[_INDEX][.STEP]...]
  -u, --user=USER, --me    only this user's jobs, or your own
  -t, --state=STATE        only PENDING or RUNNING jobs
  -n, --name=NAME          also -p, --partition; -A, --account; -q, --qos; -w, --nodelist
  -s, --signal=SIGNAL      do not cancel, but send this signal to the job's steps
  -b, --batch              send it to the batch script's shell instead
  -f, --full               send it to the steps, the shell and the shell's children
  -i, --interactive        ask before each job
  -v, --verbose            report jobs that have ended or are unknown
"""
_FLAGS = """
A,account= b,batch ctld f,full H,hurry i,interactive me n,name|jobname= p,partition= Q,quiet q,qos=
R,reservation= sibling= s,signal= t,state= u,user= w,nodelist= wckeys|wckey=
"""
_VARIABLES = {
    "SCANCEL_ACCOUNT": "account",
    "SCANCEL_NAME": "name",
    "SCANCEL_PARTITION": "partition",
    "SCANCEL_QOS": "qos",
    "SCANCEL_STATE": "state",
    "SCANCEL_USER": "user",
    "SCANCEL_WCKEY": "wckeys",
}
_FILTERS = ("account", "name", "partition", "qos", "reservation", "state", "user", "nodelist")


def main(argv: list[str]) -> int:
    if (options := read_options(argv, _FLAGS, _USAGE, _VARIABLES)) is None:
        return 0
    filters = [each for each in options.given if each.name in (*_FILTERS, "wckeys")]
    # An empty variable in `scancel -u "$NAME"` must not select everyone's jobs.
    if empty := [each.name for each in filters if not (each.value or "").strip(", \t")]:
        raise UsageError(f"--{empty[0]} was given an empty value, so nothing was cancelled.")
    named = [each for word in options.words for each in ids.references(",".join(word.split()))]
    if not named and (options.words or not (filters or options.has("me"))):
        raise UsageError("No job identification provided")
    return _Order(options, named).carry_out()


class _Order:
    """One command line's cancel or signal. A job that refuses it does not stop the others."""

    def __init__(self, options: Parsed, named: list[ids.Reference]) -> None:
        self._options, self._named = options, named
        self._signal = _signal_of(options)
        self._states = states.parse_states(",".join(options.every("state")))
        self._listing = Listing()
        self._exit_code = 0

    def carry_out(self) -> int:
        options, named = self._options, self._named
        search = jobs.search_for(options, named, None, mine=options.has("me"))
        found = self._listing.rows(search)
        rows = jobs.select(self._listing, found, options)
        rows = [row for row in rows if not self._states or row.state in self._states]
        self._report_missing(found)
        if _is_set(options, "interactive"):
            rows = [row for row in rows if self._confirm(row)]
        for job, step in [(each.job, each.step) for each in named if each.step]:
            for row in rows:
                if job in (row.status.id, row.array):
                    self._signal_step(row, step)
        whole = {each.job for each in named if each.step is None}
        if named:
            rows = [row for row in rows if {row.status.id, row.array} & whole]
        if self._signal in (None, signal.SIGKILL):
            self._cancel(rows, found, whole)
        else:
            self._send_signal(rows, whole)
        return self._exit_code

    def _cancel(self, rows: list[JobRow], found: list[JobRow], whole: set[str]) -> None:
        """Cancel each user's jobs in one request, so that none starts in the place of another."""
        only_queued = self._states == {"PENDING"}
        chosen = set(rows)
        spared = {
            row.array
            for row in found
            if row not in chosen and not (only_queued and row.state != "PENDING")
        }
        by_user: dict[str, dict[str, None]] = defaultdict(dict)
        for row in rows:
            # A search by name may have left out an element that was renamed.
            is_all = (row.array in whole or not self._named) and not self._options.has("name")
            its_ids = [row.array] if is_all and row.array not in spared else _ids_of(row)
            by_user[row.status.user].update(dict.fromkeys(its_ids))
        for its_jobs in map(list, by_user.values()):
            for at in range(0, len(its_jobs), MAX_NAMED_JOBS):
                batch = its_jobs[at : at + MAX_NAMED_JOBS]
                wanted = Selection(jobs=batch, state="queued" if only_queued else None)
                self._try(batch[0], self._post("/jobs/cancel", wanted))

    def _post(self, path: str, wanted: Selection) -> Callable[[], object]:
        return lambda: self._listing.connection.call("POST", path, Cancelled, body=wanted)

    def _send_signal(self, rows: list[JobRow], whole: set[str]) -> None:
        target = SignalTarget.SHELL if _is_set(self._options, "batch") else SignalTarget.STEPS
        target = SignalTarget.ALL if _is_set(self._options, "full") else target
        for row in rows:
            job = row.status
            if job.state is JobState.RUNNING:
                self._signal_job(
                    row, target if job.is_batch or row.has_script else SignalTarget.MAIN
                )
            elif job.id in whole:
                self._fail(job.id, "Job is pending execution, so it has no process")

    def _signal_job(self, row: JobRow, target: SignalTarget) -> None:
        path = f"{api_path(row.status.id)}/signal"
        query = {"number": int(self._signal or signal.SIGKILL), "target": target.value}
        self._try(row.id, lambda: self._listing.connection.call("POST", path, None, query=query))

    def _signal_step(self, row: JobRow, step: str) -> None:
        from shoal.client.steps import signal_step

        connection, job = self._listing.connection, row.status.id
        if step.isdigit():
            self._try(
                f"{job}.{step}", lambda: signal_step(connection, job, int(step), self._signal)
            )
        elif step == "batch":
            self._signal_job(row, SignalTarget.SHELL)

    def _try(self, name: str, request: Callable[[], object]) -> None:
        try:
            request()
        except Forbidden:
            # A filter that names no user means the jobs that the caller may cancel.
            if self._named or self._options.has("user"):
                self._fail(name, "Access/permission denied")
        except NotFound:
            self._is_gone(name)
        except InvalidArgument as error:
            self._fail(name, str(error))

    def _report_missing(self, found: list[JobRow]) -> None:
        known = {job for row in found for job in (row.array, *_ids_of(row))} if self._named else ()
        for job, step in dict.fromkeys(self._named):
            if job not in known and (job == base_id(job) or base_id(job) not in known):
                self._is_gone(f"{job}.{step}" if step else job)

    def _is_gone(self, name: str) -> None:
        """Note a job or step that has ended or never was, which a job's cancel passes over."""
        is_cancel = self._signal in (None, signal.SIGKILL) and "." not in name
        if self._options.has("verbose") or not (is_cancel or self._options.has("quiet")):
            self._fail(name, "Invalid job id specified", 0 if is_cancel else 1)

    def _fail(self, name: str, cause: str, exit_code: int = 1) -> None:
        messages.error(f"Kill job error on job {'step ' * ('.' in name)}id {name}: {cause}")
        self._exit_code = max(self._exit_code, exit_code)

    def _confirm(self, row: JobRow) -> bool:
        verb = "Cancel" if self._signal is None else "Signal"
        job = f"{row.array}_[{row.task}]" if row.indices[1:] else row.id
        question = f"{verb} job_id={job} name={quoted(row.status.name)} partition={row.partition}"
        while True:
            print(f"{question} [y/n]? ", end="", flush=True)
            answer = sys.stdin.readline()
            if not answer or answer.strip().lower()[:1] in ("y", "n"):
                return answer.strip().lower().startswith("y")


def _ids_of(row: JobRow) -> Iterator[str]:
    yield from (element_id(row.array, index) for index in row.indices) if row.indices else [row.id]


def _is_set(options: Parsed, name: str) -> bool:
    variable = os.environ.get(f"SCANCEL_{name.upper()}", "")
    return options.has(name) or variable.lower() in ("true", "t")


def _signal_of(options: Parsed) -> int | None:
    if (text := options.last("signal")) is None:
        return None
    try:
        return parse_signal(text)
    except InvalidArgument:
        raise UsageError(f"Unknown job signal: {quoted(text)}. Name one, such as USR1.") from None
