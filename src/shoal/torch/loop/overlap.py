"""Sends buckets of gradients, from a thread, while the worker's last backward pass still runs.

No worker knows which parameters a pass will use, or whether the script will change a gradient after
the backward pass has made it. So this sends a copy of those that the previous step used, and
afterwards names any whose final sum is not what was sent. They are then reduced again.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.torch.loop.buckets import Bucket
from shoal.torch.loop.gradient_sums import in_memory_order
from shoal.torch.loop.gradients import Gradients, PartialSums, reals
from shoal.torch.loop.planes import Plane
from shoal.torch.loop.planes.streams import queued_work, side_stream
from shoal.training.worker_group import WorkerGroup

_RESEND_SECONDS = 0.002

# Reduces one bucket, given this worker's parts by their first partitions, and returns the totals.
Reduce = Callable[[Bucket, dict[int, torch.Tensor]], Gradients]


class Overlap:
    """The early reduction of one pass's buckets. The group's mesh is its own until `finish`.

    `late` has the parameters that the script is known to change, which wait for the batch's end.
    """

    def __init__(
        self,
        group: WorkerGroup,
        topic: str,
        plane: Plane,
        sums: PartialSums,
        subtrees: Sequence[PartitionRange],
        buckets: list[Bucket],
        late: set[int],
        reduce: Reduce,
    ) -> None:
        self.totals: Gradients = {}
        self._group, self._topic, self._device, self._sums = group, topic, plane.device, sums
        self._plane = plane
        self._subtrees, self._buckets, self._late, self._reduce = subtrees, buckets, late, reduce
        self._bucket_of = {index: bucket for bucket in buckets for index in bucket.offsets}
        self._copies: dict[Bucket, torch.Tensor] = {}  # of the last subtree's sums
        self._early: list[int] = []
        self._missing = {bucket: set(bucket.offsets) if subtrees else set() for bucket in buckets}
        self._earlier: dict[int, Gradients] = {}  # the finished subtrees' sums
        self._written = {bucket: queued_work(plane.device) for bucket in buckets}
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._send, name="shoal-gradients", daemon=True)
        self._thread.start()

    def watch(self, partitions: Iterator[int]) -> Iterator[int]:
        """Yield a worker's partitions, and fill the buckets during the last one's backward pass."""
        try:
            for partition in partitions:
                with ExitStack() as stack:
                    if partition == self._subtrees[-1].stop - 1:
                        stack.enter_context(self._hooked())
                    yield partition
        except BaseException:
            self._cancel()
            raise

    def finish(self) -> list[int]:
        """Send the rest, wait for all, and return the parameters that were sent too early."""
        try:
            final = self._sums.subtotals[self._subtrees[-1]] if self._subtrees else {}
            for bucket in self._buckets:
                for index in list(self._missing[bucket]):
                    self._fill(index, [final[index]] if index in final else [])
            stale = [index for index in self._early if not self._holds(index, final.get(index))]
            self._thread.join()
        except BaseException:
            self._cancel()
            raise
        if self._error is not None:
            raise self._error
        self._late.update(stale)
        return stale

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        self._earlier = {span.start: self._sums.subtotals[span] for span in self._subtrees[:-1]}
        with ExitStack() as hooks:
            for index in self._bucket_of.keys() - self._late:
                if (parameter := self._sums.parameters[index]).requires_grad:
                    hook = partial(self._on_gradient, index)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            yield

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        if index in self._missing[self._bucket_of[index]]:
            self._early.append(index)
            self._fill(index, self._sums.terms_of(index))

    def _fill(self, index: int, terms: list[torch.Tensor]) -> None:
        """Write the sum of `terms`, added in their order, to a parameter's place in its bucket."""
        bucket = self._bucket_of[index]
        if bucket not in self._copies:
            make = bucket.empty if terms and len(bucket.offsets) == 1 else bucket.blank
            self._copies[bucket] = make(self._device)
        place = bucket.view(self._copies[bucket], index)
        with torch.no_grad():
            if terms:
                total = place if terms[0].device == place.device else place.to(terms[0].device)
                total.copy_(terms[0])
                for term in terms[1:]:
                    reals(total).add_(reals(term))
                if total is not place:
                    place.copy_(total)
        self._written[bucket] += queued_work(self._device)
        with self._changed:
            self._missing[bucket].remove(index)
            if not self._missing[bucket]:
                self._changed.notify()

    def _holds(self, index: int, gradient: torch.Tensor | None) -> bool:
        """Return whether what was sent for a parameter has the bits of `gradient`."""
        if gradient is None:
            return False
        bucket = self._bucket_of[index]
        sent = bucket.view(self._copies[bucket], index)
        ours, theirs = (reals(in_memory_order(x)).view(torch.int32) for x in (sent, gradient))
        return torch.equal(ours, theirs.to(ours.device))

    def _send(self) -> None:
        try:
            self._group.all_gather(self._topic)  # no data may go to a worker that does otherwise
            with self._plane.pipelined():
                for bucket in self._buckets:
                    self._await(bucket)
                    with side_stream(self._device, self._written[bucket]):
                        self._send_bucket(bucket)
        except BaseException as error:
            self._error = error

    def _await(self, bucket: Bucket) -> None:
        """Wait until a bucket is full, and meanwhile keep the earlier ones' data moving."""
        while True:
            timeout = _RESEND_SECONDS if self._group.mesh.send_more() else None
            with self._changed:
                self._group.check()
                if not self._missing[bucket]:
                    return
                self._changed.wait(timeout)

    def _send_bucket(self, bucket: Bucket) -> None:
        parts = {at: bucket.flat(sums, self._device) for at, sums in self._earlier.items()}
        if self._subtrees:
            parts[self._subtrees[-1].start] = self._copies[bucket]
        self.totals |= self._reduce(bucket, parts)

    def _cancel(self) -> None:
        self._group.interrupt.set("the pass was abandoned")
        with self._changed:
            self._changed.notify()
        self._thread.join()
