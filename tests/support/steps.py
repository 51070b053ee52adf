"""Helpers that run steps through the client, as `srun` does."""

from contextlib import contextmanager

from shoal.client.steps import Output, RunningStep
from shoal.protocol.messages import ExecRequest
from shoal.records.steps import Share, StepSpec
from shoal.resources import Resources

SMALL = Resources.of(cpus=0.25)


@contextmanager
def asked(client, job, *shares, **spec):
    """Ask for a step, by default of one task on a whole worker, and close it on exit."""
    shares = shares or (() if spec.get("holds_job") else (Share(),))
    step = RunningStep(client._connection, job, StepSpec(shares=shares, **spec))
    try:
        yield step
    finally:
        step.close()


def launch(step, script, **request):
    """Wait for a step's share, run `script` as each task with its number in $0, and return it."""
    record = step.start()
    commands = [("bash", "-c", script, str(task)) for task in range(record.tasks)]
    step.launch([ExecRequest(command=command, **request) for command in commands])
    return record


class Reader:
    """A step's output so far, by task."""

    def __init__(self, step):
        self._step, self._events = step, step.events()
        self.stdout, self.stderr = {}, {}

    def until(self, text, tasks=1):
        """Read until this many tasks have printed `text`."""
        while sum(text.encode() in data for data in self.stdout.values()) < tasks:
            self._keep(next(self._events))
        return self

    def finish(self):
        """Read to the end, and return each task's stdout as text."""
        for event in self._events:
            self._keep(event)
        return [self.stdout.get(task, b"").decode() for task in range(len(self._step.exits))]

    def _keep(self, event):
        if isinstance(event, Output):
            streams = self.stderr if event.is_stderr else self.stdout
            streams.setdefault(event.task, bytearray()).extend(event.data)
