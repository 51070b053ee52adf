"""Assignment of a trace's jobs to the leaf queues of the simulated config."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate

from shoal.config import Config
from shoal.config.error_messages import listed, suggestion
from shoal.errors import InvalidArgument, JobRejected
from shoal.scheduler import Scheduler
from shoal.scheduler.policy import Queue
from shoal.scheduler.queue_mapping import choose_queue, find_queues, may_submit
from shoal.simulate.traces import TraceJob

Choices = tuple[str, ...]


class Assignment:
    """The leaf queue of each job in a trace, guessed for the jobs that name none.

    Jobs are identified by their index in the trace. `queues` has each job's leaf, or None if the
    config's queue mappings or default queue choose it. `guessed` has only the guesses, which follow
    `split` if it is given, and otherwise the queues' guarantees.
    """

    def __init__(self, config: Config, split: str | None) -> None:
        self.queues: list[str | None] = []
        self.guessed: dict[int, str] = {}
        self._config, self._is_given = config, split is not None
        self._leaves = {q.path: q for q in config.policy.root.walk() if q.is_leaf and not q.stopped}
        self._weights = self._by_guarantee() if split is None else self._given_split(split)
        self._unknown: dict[str, None] = {}
        self._keeps_users_together = False

    def assign(self, jobs: Sequence[TraceJob], earlier: Mapping[int, str]) -> None:
        """Choose a queue for every job.

        `earlier` has the guesses made for another config. They are kept where possible, so that two
        compared replays have the same workload.
        """
        choices_for = cache(self._choices)
        undecided: dict[int, Choices] = {}
        for number, job in enumerate(jobs):
            named, choices = choices_for(job.queues, job.user, job.node_label)
            self.queues.append(named)
            if earlier.get(number) in choices:
                self.guessed[number] = earlier[number]
            elif choices:
                undecided[number] = choices
        users = {jobs[number].user for number in self.guessed.keys() | undecided}
        self._keeps_users_together = "" not in users and len(users) >= len(self._weights)
        if self._keeps_users_together:
            self.guessed |= self._by_user(jobs, undecided)
        else:
            self.guessed |= {n: self._by_number(n, choices) for n, choices in undecided.items()}
        for number, queue in self.guessed.items():
            self.queues[number] = queue

    def assumptions(self) -> list[str]:
        """Return sentences that tell the user of unknown queues and of the guesses made."""
        counts = sorted(Counter(self.guessed.values()).items())
        split = listed(f"{count:,} to {queue}" for queue, count in counts)
        together = ", each user's together" if self._keeps_users_together else ""
        lines = [
            self._unknown and f"The config has no queue called {listed(self._unknown)}.",
            counts and f"Jobs that name no leaf went {split}{together}.",
        ]
        return [line for line in lines if isinstance(line, str)]

    def _choices(self, names: Choices, user: str, label: str | None) -> tuple[str | None, Choices]:
        """Return the leaf queue that a job names, or else None and the leaves to guess among.

        There are no leaves to guess among if the config chooses this user's queue.
        """
        groups = self._config.groups.get(user, ())
        named = next(filter(None, map(self._find_queue, names)), None)
        if named is not None and named.is_leaf:
            return named.path, ()
        if named is not None:
            below = [queue for queue in named.walk() if queue.path in self._leaves]
            found = [queue for queue in below if queue.path in self._weights] or below
        else:
            self._unknown.update(dict.fromkeys(names))
            if not self._is_given and self._has_own_queue(user, groups):
                return None, ()
            found = [self._leaves[path] for path in self._weights]
        found = [q for q in found if not label or q.labels is None or label in q.labels] or found
        found = [queue for queue in found if may_submit(queue, user, groups)] or found
        return None, tuple(queue.path for queue in found)

    def _by_number(self, number: int, choices: Choices) -> str:
        """Pick one of `choices` for the job with index `number`, in proportion to weight.

        Multiples of the golden ratio spread the picks evenly over any stretch of the trace.
        """
        bounds = list(accumulate(self._weights.get(queue, 1.0) for queue in choices))
        return choices[bisect(bounds, number * 0.6180339887 % 1 * bounds[-1])]

    def _by_user(self, jobs: Sequence[TraceJob], undecided: dict[int, Choices]) -> dict[int, str]:
        """Return a queue for each undecided job, keeping each user's jobs together.

        Each user goes to the queue that is least loaded for its weight. Users with the fewest
        choices go first, and among those the ones with the most work.
        """
        work: dict[tuple[str, Choices], float] = defaultdict(float)
        for number, choices in undecided.items():
            job, each = jobs[number], jobs[number].resources
            work[job.user, choices] += job.duration * job.workers * (each.gpus or each.cpus)
        load: dict[str, float] = defaultdict(float)
        chosen = {}
        for key, amount in sorted(work.items(), key=lambda item: (len(item[0][1]), -item[1])):
            chosen[key] = min(key[1], key=lambda q: (load[q] + amount) / self._weights.get(q, 1.0))
            load[chosen[key]] += amount
        return {number: chosen[jobs[number].user, choices] for number, choices in undecided.items()}

    def _find_queue(self, name: str) -> Queue | None:
        """Return the queue with this name or path suffix, or None unless there is just one."""
        policy, ending = self._config.policy, f".{name}".lower()
        found = find_queues(policy, name) or [
            queue for queue in policy.root.walk() if f".{queue.path}".lower().endswith(ending)
        ]
        return found[0] if len(found) == 1 else None

    def _has_own_queue(self, user: str, groups: Sequence[str]) -> bool:
        try:
            return bool(choose_queue(self._config.policy, None, user, groups))
        except JobRejected:
            return False

    def _given_split(self, text: str) -> dict[str, float]:
        split = {}
        for part in text.split(","):
            match = re.fullmatch(r"\s*([^=\s]+)\s*(?:=\s*(\d{1,9}(?:\.\d+)?)%?\s*)?", part)
            if match is None or not float(match[2] or 1):
                raise InvalidArgument(f"write --split like vision=70,speech=30, not {text!r}.")
            if (leaf := self._find_queue(match[1])) is None or leaf.path not in self._leaves:
                advice = suggestion(match[1], self._leaves)
                raise InvalidArgument(f"--split: no leaf is called {match[1]!r}. {advice}")
            split[leaf.path] = float(match[2] or 1)
        return split

    def _by_guarantee(self) -> dict[str, float]:
        scheduler = Scheduler(self._config.policy)
        for node in self._config.nodes:
            scheduler.set_node(node, usable=True)
        leaves = (queue for queue in scheduler.queues() if queue.name in self._leaves)
        return {queue.name: queue.guaranteed for queue in leaves if queue.guaranteed}
