"""The controller: its parts, put together and listening for agents and workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from shoal.controller.agents import Agents
from shoal.controller.bookings import Bookings
from shoal.controller.bundles import Bundles
from shoal.controller.jobs import JobDesk
from shoal.controller.ledger import Ledger
from shoal.controller.members import Members
from shoal.controller.pulses import Pulses
from shoal.controller.roster import Roster
from shoal.controller.saves import Saves
from shoal.controller.store import Store
from shoal.engines import Engine
from shoal.errors import Unavailable
from shoal.home import Home
from shoal.lifecycle import Cluster
from shoal.protocol.handshake import Contact
from shoal.protocol.streams import Stream


class Controller:
    def __init__(self, home: Home, cluster: Cluster, store: Store, *, durable: bool) -> None:
        self.secret = store.secret()
        self.ledger = Ledger(cluster, store)
        self.roster = Roster(self.ledger)
        for reading in store.readings():
            cluster.meters.restore(reading)
        for job in store.unfinished_jobs():
            cluster.restore(job)
        self.agents = Agents(self.ledger, self.roster, self.secret)
        bundles = Bundles(home)
        self.jobs = JobDesk(self.ledger, self.agents, bundles)
        saves = Saves(home.saves, self.ledger, durable=durable)
        saves.sweep()
        self.pulses = Pulses(self.ledger)
        self._members = Members(self.ledger, saves, bundles, self.pulses)
        self._conversations: dict[Stream, asyncio.Task[None]] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        self._conversations[stream] = asyncio.create_task(self._converse(stream))

    def close(self) -> None:
        self.ledger.close()
        self.agents.close()
        for task in self._conversations.values():
            task.cancel()

    async def _converse(self, stream: Stream) -> None:
        try:
            with closing(stream), suppress(OSError, Unavailable):
                hello = await stream.greet(self.secret)
                if hello.worker is None:
                    await self.agents.serve(hello.node, stream)
                else:
                    await self._members.serve(hello.worker, stream)
        finally:
            del self._conversations[stream]


@asynccontextmanager
async def run_controller(
    home: Home, cluster: Cluster, engine: Engine, *, durable: bool
) -> AsyncIterator[Controller]:
    """Run a controller on what is stored in `home`, for as long as the block lasts."""
    async with AsyncExitStack() as cleanup:
        store = cleanup.enter_context(closing(Store(home, durable=durable)))
        controller = Controller(home, cluster, store, durable=durable)
        server = await asyncio.start_server(controller.accept, engine.host, 0, backlog=1024)
        cleanup.push_async_callback(engine.stop)
        cleanup.callback(controller.close)
        cleanup.callback(server.close)
        contact = Contact(engine.host, server.sockets[0].getsockname()[1])
        await engine.start(contact, controller.secret, controller.roster.declare)
        if engine.landlord is not None:
            bookings = Bookings(controller.ledger, controller.roster, engine.landlord)
            await bookings.start()
            cleanup.callback(asyncio.create_task(bookings.keep_in_touch()).cancel)
        for listener in (controller.agents, controller.pulses):
            cleanup.callback(asyncio.create_task(listener.listen_for_silence()).cancel)
        yield controller
