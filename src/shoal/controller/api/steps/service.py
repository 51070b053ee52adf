"""The steps of running jobs: their admission, their records, and their end."""

import asyncio
import signal
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from shoal.controller.api.access import Caller
from shoal.controller.api.interactive import InteractiveJobs
from shoal.controller.api.job_lookup import JobLookup
from shoal.controller.api.links import (
    ClientLink,
    JobEntrance,
    answer,
    send_heartbeats,
    until_one_ends,
)
from shoal.controller.api.steps.relay import Relay
from shoal.controller.api.steps.watch import Watch
from shoal.controller.api.visibility import Visibility
from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import CANNOT_WRITE, Committer
from shoal.errors import InvalidArgument, NotFound, Unavailable
from shoal.lifecycle import Job
from shoal.lifecycle.shares import place
from shoal.protocol import messages
from shoal.protocol.execs import RETURN_TIMEOUT, SILENCE_TIMEOUT
from shoal.protocol.framing import expect
from shoal.protocol.messages import StepEnded, StepRequest
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit, JobState, WorkerId
from shoal.records.steps import HOLDER, MAX_STEPS_PER_JOB, Placement, Step, worst
from shoal.util import clock

MAX_CLIENTS = 4096
# A client that its user has suspended says nothing, and keeps its step for this long.
_SILENCE_TIMEOUT = 600.0
_BUSY = "the job's other steps are using the resources that this one needs"
_KILLED = Exit(signal=int(signal.SIGKILL))


@dataclass
class _Running:
    relay: Relay
    watch: Watch
    keeper: asyncio.Task[None]


@dataclass
class _Client:
    """One connection of a step's client."""

    link: ClientLink
    running: _Running | None = None
    has_given_up: bool = False  # before the step began


class StepService:
    """Runs clients' steps inside their jobs. A step outlasts its connections and the controller."""

    def __init__(
        self,
        committer: Committer,
        nodes: NodeTracker,
        entrance: JobEntrance,
        interactive: InteractiveJobs,
    ) -> None:
        self._committer, self._cluster, self._store = committer, committer.cluster, committer.store
        self._nodes, self._entrance, self._interactive = nodes, entrance, interactive
        self._lookup = JobLookup(committer)
        self._running: dict[str, dict[str, _Running]] = {}  # by job, and then by key
        self._clients = 0
        for key, step in self._store.running_steps():
            if step.holds_job and (job := self._cluster.jobs.get(step.job)):
                interactive.hold(job, key)
            self._add(key, step)

    def close(self) -> None:
        for steps in self._running.values():
            for running in steps.values():
                running.keeper.cancel()

    def search(self, caller: Caller, job_ids: list[str]) -> list[Step]:
        """Return the steps of jobs, as far as the caller may see them."""
        seen: dict[str, Visibility] = {}
        steps = self._store.steps(job_ids)
        for job_id in {step.job for step in steps}:
            seen[job_id] = Visibility.of(caller, self._lookup.find(job_id), self._cluster.scheduler)
        return [seen[step.job].step(step) for step in steps]

    def send_signal(self, caller: Caller, job_id: str, step: int, number: int | None) -> None:
        """Send a signal to a running step's tasks. None cancels the step, with SIGKILL."""
        job = self._lookup.find(job_id)
        Visibility.of(caller, job, self._cluster.scheduler).require_full("signal its steps")
        if number is not None and number not in signal.valid_signals():
            raise InvalidArgument(f"there is no signal {number}. Name one, such as USR1.")
        for running in self._running.get(job.id, {}).values():
            if running.relay.step.number == step != HOLDER:
                running.relay.send_signal(number)
                return
        raise NotFound(f"job {job.id} has no running step {step}.")

    async def attach(self, worker: WorkerId, key: str, task: int, stream: MessageStream) -> None:
        """Serve a node's connection for one task, or tell it that the task's step is over."""
        running = self._running.get(worker.job, {}).get(key)
        placements = running.relay.placements if running else []
        if running is None or not 0 <= task < len(placements) or placements[task].worker != worker:
            stream.send(StepEnded())
            return
        try:
            await running.relay.serve_task(task, stream)
        finally:
            if running.watch.stop_reason:
                self._entrance.announce_change(worker.job)

    async def serve(self, caller: Caller, job_id: str, link: ClientLink) -> None:
        """Serve one connection of a client, until the step ends or the connection does."""
        client = _Client(link)
        self._clients += 1
        try:
            with suppress(OSError):
                async with asyncio.timeout(SILENCE_TIMEOUT):
                    request = expect((await link.receive())[0], StepRequest)
                await until_one_ends(
                    self._read(client),
                    send_heartbeats(link),
                    answer(link, self._run(caller, job_id, request, client)),
                )
        finally:
            self._clients -= 1
            if client.running is not None and client.running.relay.client is link:
                client.running.relay.client = None
                client.running.watch.client_left()
                self._entrance.announce_change(client.running.relay.step.job)

    async def _read(self, client: _Client) -> None:
        while True:
            async with asyncio.timeout(_SILENCE_TIMEOUT):
                message, payload = await client.link.receive()
            if client.running is None:
                if isinstance(message, messages.EndStep):
                    client.has_given_up = True
                    return
            elif isinstance(message, messages.EndStep):
                client.running.relay.last = message
                self._entrance.announce_change(client.running.relay.step.job)
            else:
                await client.running.relay.from_client(message, payload)

    async def _run(
        self, caller: Caller, job_id: str, request: StepRequest, client: _Client
    ) -> StepEnded:
        running = self._running.get(job_id, {}).get(request.key)
        if running is None and request.running is not None:
            return StepEnded("it was over when the controller was reached again")
        if running is None or self._lookup.find(job_id).request.user != caller.name:
            job = await self._entrance.own_job(caller, job_id)
            if self._clients > MAX_CLIENTS:
                raise Unavailable(f"{MAX_CLIENTS} steps run or wait. Try again when some end.")
            if request.spec.holds_job:
                self._interactive.hold(job, request.key)
            try:
                running = await self._start(caller, job, request, client.link)
            except BaseException as error:
                if request.spec.holds_job and request.key not in self._running.get(job.id, {}):
                    may_return = not (client.has_given_up or isinstance(error, InvalidArgument))
                    self._interactive.release(job.id, delay=RETURN_TIMEOUT * may_return)
                raise
        client.running = running
        running.relay.connect_client(client.link, request.running)
        self._entrance.announce_change(job_id)
        return await running.relay.serve_client(client.link)

    async def _start(
        self, caller: Caller, job: Job, request: StepRequest, link: ClientLink
    ) -> _Running:
        """Wait until a step has its share, and store it."""
        spec, explained = request.spec, ""
        while True:
            await self._entrance.await_start(caller, job, link, may_queue=spec.holds_job)
            others = self._running.get(job.id, {})
            if request.key in others:  # an earlier connection has started it meanwhile
                return others[request.key]
            steps = [each.relay.step for each in others.values()]
            reason = _BUSY if any(step.tasks for step in steps) else ""
            if placements := place(job, spec, steps):
                self._check_nodes(placements)
                step = self._numbered(job, request, placements)
                with suppress(Unavailable):
                    if self._committer.is_writable:
                        self._store.put_step(step, request.key)
                        return self._add(request.key, step)
                reason = CANNOT_WRITE
            if reason and reason != explained:
                link.send(messages.ExecWaiting(explained := reason))
                await link.drain()
            await self._entrance.change_of(job.id)

    def _check_nodes(self, placements: tuple[Placement, ...]) -> None:
        for placement in placements:
            node = self._nodes.nodes.get(placement.node)
            if node is not None and node.agent is not None and not node.takes_tasks:
                raise Unavailable(
                    f"nothing was run: the agent of node {placement.node} is of an earlier "
                    "release. Restart the cluster once the node is idle."
                )

    def _numbered(self, job: Job, request: StepRequest, placements: tuple[Placement, ...]) -> Step:
        spec = request.spec
        number = self._store.next_step_number(job.id) if spec.shares else HOLDER
        if number >= MAX_STEPS_PER_JOB:
            raise InvalidArgument(
                f"job {job.id} has had {MAX_STEPS_PER_JOB} steps, which is the most. Use an array."
            )
        return Step(
            job=job.id,
            number=number,
            name=spec.name,
            placements=placements,
            started_at=clock.now() + clock.offset(),
            overlaps=spec.overlaps,
            holds_job=spec.holds_job,
        )

    def _add(self, key: str, step: Step) -> _Running:
        relay = Relay(step)
        watch = Watch(relay, key, self._cluster, self._nodes)
        running = _Running(relay, watch, asyncio.create_task(self._keep(key, relay, watch)))
        self._running.setdefault(step.job, {})[key] = running
        return running

    async def _keep(self, key: str, relay: Relay, watch: Watch) -> None:
        """Watch a step until it is over, and then store its end and free its share."""
        step, reason = relay.step, None
        while relay.last is None and (reason := watch.check()) is None:
            await self._entrance.change_of(step.job)
        ended = _ended(relay, is_stopped=bool(watch.stop_reason))
        if step.holds_job:
            if relay.last is not None and not relay.last.is_cancelled:
                self._interactive.finish(step.placements[0].worker, relay.last.exit)
            self._interactive.release(step.job)
        while True:
            with suppress(Unavailable):
                if step.holds_job:
                    await self._committer.committed()
                self._store.put_step(ended, None)
                break
            await self._entrance.change_of(step.job)
        del self._running[step.job][key]
        if not self._running[step.job]:
            del self._running[step.job]
        relay.end(reason or "")
        self._entrance.announce_change(step.job)


def _ended(relay: Relay, *, is_stopped: bool) -> Step:
    """Return the record of a step that is over."""
    if relay.last is not None:
        ending, is_cancelled = relay.last.exit, relay.last.is_cancelled
    else:
        ending = worst([*relay.exits.values(), *[_KILLED] * bool(relay.running)])
        is_cancelled = True
    state = JobState.SUCCEEDED if ending.code == 0 else JobState.FAILED
    is_stopped = is_stopped or relay.is_cancelled or ending.signalled
    if is_cancelled or (is_stopped and state is JobState.FAILED):
        state = JobState.CANCELLED
    kept = Exit(code=ending.code, signal=ending.signal)  # its reason may quote the command
    return replace(relay.step, state=state, exit=kept, finished_at=clock.now() + clock.offset())
