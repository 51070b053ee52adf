"""The relay between a running step's client and its tasks.

It keeps none of their messages. Whenever both ends of a task are there, it tells them so.
"""

import asyncio
import signal
from contextlib import suppress

from shoal.controller.api.links import ClientLink
from shoal.protocol import messages
from shoal.protocol.messages import Message
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit
from shoal.records.steps import Step

_FOR_A_TASK = (messages.TaskMessage, messages.TaskReceipt)


class Relay:
    """The connections of one running step, and what has been seen of its tasks."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.placements = [each for each in step.placements for _ in range(each.tasks)]  # by task
        self.client: ClientLink | None = None
        self.nodes: dict[int, MessageStream] = {}
        self.ever_connected: set[int] = set()
        self.running = set(range(step.tasks))
        self.exits: dict[int, Exit] = {}
        self.is_cancelled = False
        self.last: messages.EndStep | None = None  # the client's word that the step is over
        self.over: messages.StepEnded | None = None
        self._is_discarding = False
        self._has_news = asyncio.Event()

    def connect_client(self, client: ClientLink, running: list[int] | None) -> None:
        self.client = client
        if running is not None:
            self.running = set(running).intersection(range(self.step.tasks))
        client.send(messages.StepStarted(self.step))
        for task in self.nodes:
            self._introduce(task)

    async def from_client(self, message: Message, payload: bytes) -> None:
        if isinstance(message, _FOR_A_TASK) and (node := self.nodes.get(message.task)):
            node.send(message, payload)
            with suppress(OSError):  # `serve_task` sees the loss of the node
                await node.drain()

    async def serve_task(self, task: int, node: MessageStream) -> None:
        """Pass a task's messages to the client, until the task's node hangs up."""
        if earlier := self.nodes.get(task):
            earlier.abort()
        self.nodes[task] = node
        self.ever_connected.add(task)
        try:
            self._introduce(task)
            if self.is_cancelled:
                node.send(messages.ExecSignal(signal.SIGKILL))
            while True:
                message, payload = await node.receive()
                if isinstance(message, messages.TaskMessage):
                    if isinstance(message.message, messages.ExecEnded):
                        self.running.discard(task)
                        self.exits[task] = message.message.exit
                    if self._is_discarding and self.client is None:
                        node.send(messages.TaskReceipt(task, message.serial + 1))
                self.tell_client(message, payload)
                await self._drain()
        finally:
            if self.nodes.get(task) is node:
                del self.nodes[task]

    def discard_output(self) -> None:
        """Take the absent client's place, so that the tasks can write and end without it."""
        if not self._is_discarding:
            self._is_discarding = True
            for task in self.nodes:
                self._introduce(task)

    def lose(self, task: int, ending: Exit) -> None:
        self.running.discard(task)
        self.exits[task] = ending
        self.tell_client(messages.TaskLost(task, ending))
        if node := self.nodes.get(task):
            node.abort()

    def send_signal(self, number: int | None) -> None:
        """Signal the tasks that are connected. None cancels the step, with SIGKILL for all."""
        self.is_cancelled = self.is_cancelled or number in (None, signal.SIGKILL)
        self.tell_tasks(messages.ExecSignal(number or signal.SIGKILL))

    def tell_tasks(self, message: Message) -> None:
        for node in self.nodes.values():
            node.send(message)

    def tell_client(self, message: Message, payload: bytes = b"") -> None:
        if self.client is not None:
            self.client.send(message, payload)
            self._has_news.set()

    async def serve_client(self, client: ClientLink) -> messages.StepEnded:
        """Write what a client is told until the step is over, and return its last message."""
        while self.over is None:
            self._has_news.clear()
            await client.drain()
            await self._has_news.wait()
            if self.client is not client:
                raise ConnectionError("the client has connected again")
        return self.over

    def end(self, reason: str) -> None:
        self.over = messages.StepEnded(reason)
        self.tell_tasks(self.over)
        self._has_news.set()

    async def _drain(self) -> None:
        if self.client is not None:
            with suppress(OSError):  # the client's own reader sees that it is gone
                await self.client.drain()

    def _introduce(self, task: int) -> None:
        if self.client is not None or self._is_discarding:
            self.nodes[task].send(messages.TaskConnected(task))
            self.tell_client(messages.TaskConnected(task))
        if self.client is None and self._is_discarding:  # it may still wait for its command
            self.nodes[task].send(messages.StepStopping("its client went away"))
