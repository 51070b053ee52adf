"""One training loop on the elastic core: its steps, and the work that they share out.

`Run` is its public face. `train` and the frameworks' adapters also use it directly.
"""

import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from shoal.errors import InvalidArgument
from shoal.torch.loop.exchanges import MapExchange, PassExchange, PassResult
from shoal.torch.loop.gradients import PartialSums
from shoal.torch.loop.isolation import Isolation
from shoal.torch.loop.reduction import Reduction
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.seeding import seed_globals
from shoal.torch.state.lock import intercepting
from shoal.torch.state.state_dict import from_plain, pack, to_plain
from shoal.training.context import TaskContext, set_current
from shoal.training.elastic.call import Call, Combine, Work
from shoal.training.elastic.driver import open_call
from shoal.training.worker_group import WorkerGroup
from shoal.util.heap import keeping_freed_memory

T = TypeVar("T")

LEFT_EARLY = (
    "the inner loop of step {step} was left before its end. The workers add up their gradients "
    "there, so let it run out, and break out of the outer loop after it."
)


class Loop:
    """The steps of one call, as one worker takes them.

    Args:
        parameters: Those whose gradients are summed.
        first_number: The number of the first step, which earlier loops of the run precede.
        remedy: What to tell a user whose code changes a parameter in a task.
        is_seeded: Whether to seed the global generators before each task and each part of a step.
    """

    call: Call

    def __init__(
        self,
        replica: TorchReplica,
        parameters: list[torch.Tensor],
        *,
        first_number: int = 0,
        remedy: str,
        is_seeded: bool = True,
    ) -> None:
        self.replica = replica
        self.sums = PartialSums(parameters, replica.state.may_be_sparse())
        self.number = first_number  # of the current step
        self.exchanges = 0  # those that the current step has finished
        self.is_in_exchange = self.is_in_step = self.is_committed = False
        self.is_left = False  # by `break` or by an exception
        self.failure: BaseException | None = None  # what the loop or a signal's handler raised
        self.unraised: Exception | None = None  # an error in a `break`, which cannot raise one
        self._reduction, self._heap = Reduction(self.sums), ExitStack()
        self._first_number, self._remedy, self._is_seeded = first_number, remedy, is_seeded

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the call. If an exception ends the block, the last finished step is saved."""
        replica = self.replica
        with ExitStack() as stack:
            self.call = stack.enter_context(open_call(replica.options, replica))
            stack.enter_context(intercepting(signal.SIGINT, self._note_interruption))
            stack.callback(self._release_state)
            stack.callback(self._leave_user_code)
            most = self.sums.most_host_bytes(replica.options.partitions)
            stack.enter_context(self._heap).enter_context(keeping_freed_memory(most))
            yield

    def begin_step(self) -> bool:
        """Wait until a step can begin, and return True. Return False once the call is committed."""
        if self.replica.version is not None and self.replica.is_over():
            self._heap.close()  # the last checkpoint needs the memory
        self.is_in_step = self.call.begin_step()
        self.is_committed = not self.is_in_step
        self.number, self.exchanges = self._first_number + self.replica.rounds, 0
        if self.is_in_step:
            self.replica.state.drop_gradients()  # a worker that joins would lack them
            self._enter_user_code("the loop", None)
        else:
            self._seed_after_loop(self.number)
        return self.is_in_step

    def end_step(
        self, advance: Callable[[], None] = lambda: None, *, is_done: bool = False
    ) -> None:
        """Finish the step. `advance` makes its last changes to the state."""
        if not self.exchanges:  # the workers must meet in every step
            self.map(lambda _: None, 0, "an empty step")
        self._require_no_exchange()
        self._leave_user_code()
        self.replica.lock.begin_change()
        advance()
        self.is_in_step = False
        self.replica.finish_step(is_done=is_done)

    def note_break(self, advance: Callable[[], None]) -> None:
        """Keep the state as it is now for the call's result, in case the loop ends here."""
        self.is_left = True
        if self.is_in_exchange or not self.is_in_step:
            return
        self._leave_user_code()
        try:
            advance()
            self.replica.keep_as_final()
        except Exception as error:
            self.unraised = error
        self._seed_after_loop(self.number + 1)

    def backward_pass(
        self, count: int, name: str, values: dict[int, Any], *, checks_values: bool = False
    ) -> Generator[int, None, PassResult]:
        """Yield the partitions, of `count`, whose backward passes this worker is to run.

        The caller may put a plain value for each in `values`. It sets `grad` from the result. A
        parameter that this pass does not use keeps any gradient from an earlier one of the step.
        `checks_values` refuses a batch that changes a scheduler or a plain value of the state.
        """
        self._require_no_exchange()
        state = self.replica.state
        earlier = [(p, p.grad) for p in state.parameters if p.grad is not None]
        state.drop_gradients()
        topic = self._topic(name, count)
        exchange = PassExchange(topic, self.exchanges, count, self.sums, self._reduction)
        exchange.values, isolation = values, self.isolate()
        if checks_values:
            isolation.watch_values()

        def keep_buffers(partition: int) -> None:
            if partition == 0:
                exchange.buffers = isolation.buffer_changes()

        work = partial(self._tasks, name, isolation, exchange.work, keep_buffers, True)
        result = yield from self._exchange(work, exchange.combine)
        self.replica.lock.begin_change()
        self.sums.clear()
        isolation.apply(result.buffers)
        for parameter, gradient in earlier:
            parameter.grad = gradient
        return result

    def map(
        self,
        function: Callable[[int], Any],
        count: int,
        name: str,
        *,
        follows_batches: bool = False,
        expect: Callable[[list[int]], None] = lambda _: None,
    ) -> list[Any]:
        """Return `[function(i) for i in range(count)]`, each run by one worker, in all of them.

        The leader has task 0, and a successor repeats it if the leader dies. With
        `follows_batches`, task i goes to the worker that has the step's batch i. `expect` is told
        which tasks are next. Tensors come back on the CPU.
        """
        self._require_no_exchange()
        exchange = MapExchange(self._topic(name, count), count, follows_batches=follows_batches)

        def tasks(group: WorkerGroup) -> Iterator[int]:
            for index in exchange.work(group):
                if index == exchange.share[0]:
                    expect(exchange.share)
                yield index

        work = partial(self._tasks, name, self.isolate(), tasks, lambda _: None, False)
        # The function is called out here, so that none of its errors is taken for a lost peer.
        shared = Outcome(self._exchange(work, exchange.combine))
        with shared as indices:
            for index in indices:
                exchange.values[index] = plain_copy(function(index), f"the result of {name}")
        return [from_plain(value) for value in shared.value]

    def on_leader(self, function: Callable[[], T], name: str) -> T:
        """Run `function` on the leader, or its successor, and return its result in every worker."""
        result: T = self.map(lambda _: function(), 1, name)[0]
        return result

    def isolate(self) -> Isolation:
        return Isolation(self.replica.state, self.replica.lock, self._remedy)

    def reseed(self, index: int | None) -> None:
        """Seed the global generators for a task, or for the code that every worker runs."""
        if self._is_seeded:
            seed_globals(self.replica.options.seed, self.number, self.exchanges, index)

    def _seed_after_loop(self, steps: int) -> None:
        """Seed the code after the loop alike, whether or not this worker took its steps."""
        if self._is_seeded:
            seed_globals(self.replica.options.seed, "after the loop", steps)

    def _release_state(self) -> None:
        self.is_in_step = False
        self.replica.lock.end_change(is_whole=False)

    def _topic(self, name: str, count: int) -> str:
        return f"ran {name} ({count} tasks) as part {self.exchanges} of step {self.number}"

    def _exchange(self, work: Work, combine: Combine[T]) -> Generator[int, None, T]:
        self._leave_user_code()
        self.is_in_exchange = True
        result = yield from self.call.exchange(work, combine)
        self.is_in_exchange = False
        self.exchanges += 1
        self._enter_user_code("the loop", None)
        return result

    def _tasks(
        self,
        name: str,
        isolation: Isolation,
        work: Work,
        after: Callable[[int], None],
        is_partition: bool,
        group: WorkerGroup,
    ) -> Iterator[int]:
        """Yield this worker's tasks, each of which starts from the same state and its own seed."""
        for index in work(group):
            group.check()
            torch.clear_autocast_cache()  # an autocast around the loop would keep old weights
            isolation.seed_generators(self.replica.options.seed, self.number, self.exchanges, index)
            self._enter_user_code(name, index if is_partition else None, index)
            try:
                yield index
                after(index)
            finally:
                self._leave_user_code()
                isolation.roll_back()
            isolation.require_unchanged(name)

    def _enter_user_code(self, name: str, partition: int | None, task: int | None = None) -> None:
        context = TaskContext(name, self.replica.options.seed, self.number, partition)
        watchdog = self.call.group.watchdog
        if partition is None:  # an evaluation may take much longer than a step
            watchdog.reset()
        self.reseed(task)
        set_current(context)
        watchdog.start(context)

    def _leave_user_code(self) -> None:
        set_current(None)
        if self.is_in_step:
            self.call.group.watchdog.stop()

    def _require_no_exchange(self) -> None:
        if self.is_in_exchange:
            raise InvalidArgument(
                LEFT_EARLY.format(step=self.number)
                + " Nor can run.map, or the step again, be used inside it."
            )

    def _note_interruption(self, handle: Callable[[], Any]) -> None:
        try:
            handle()
        except BaseException as error:
            self.failure = error
            raise


class Outcome:
    """A context that iterates over a generator, closes it, and keeps its return value."""

    value: Any

    def __init__(self, generator: Generator[int, None, Any]) -> None:
        self._iterator = self._iterate(generator)

    def __enter__(self) -> Iterator[int]:
        return self._iterator

    def __exit__(self, *_: object) -> None:
        self._iterator.close()

    def _iterate(self, generator: Generator[int, None, Any]) -> Generator[int, None, None]:
        self.value = yield from generator


def plain_copy(value: Any, what: str) -> Any:
    """Return a value as it would arrive from another worker."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    return pack(to_plain(value, what), what).unpack(writable=True)
