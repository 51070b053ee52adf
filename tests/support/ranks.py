"""Real processes as ranks, which run whatever module-level function a test hands them."""

import functools
import multiprocessing
import runpy
import traceback
from concurrent.futures import ThreadPoolExecutor

from shoal.collective import Communicator, Interrupt, Listener, connect

SECRET = b"the secret of the test job"
PATIENCE = 60

# Each rank's address, and whether it may share memory.
LAYOUTS = {
    "shm2": [("127.0.0.1", True)] * 2,
    "tcp2": [("127.0.0.1", False)] * 2,
    "apart2": [("127.0.0.2", True), ("127.0.0.3", True)],
    "shm3": [("127.0.0.1", True)] * 3,
    "tcp3": [("127.0.0.1", False)] * 3,
    "mixed": [(f"127.0.0.{host}", True) for host in (2, 3, 2, 4, 3, 2, 2)],
}

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "shoal.collective"])


class Rank:
    """One rank's listener, mesh and communicator: the first argument of a test's function."""

    def __init__(self, rank, listener, peers):
        self.rank, self.size = rank, len(peers)
        self.listener, self.peers = listener, peers

    def connect(self, generation=0, timeout=PATIENCE):
        self.interrupt = Interrupt()
        self.mesh = connect(
            self.listener,
            self.rank,
            self.peers,
            generation=generation,
            interrupt=self.interrupt,
            timeout=timeout,
        )
        self.world = Communicator(self.mesh)


class Gang:
    """A set of rank processes in one of `LAYOUTS`. They listen until `connect()` is called."""

    def __init__(self, layout):
        self.processes, self._pipes = [], []
        for rank, (host, shared) in enumerate(LAYOUTS[layout]):
            ours, theirs = _processes.Pipe()
            process = _processes.Process(target=_serve, args=(theirs, rank, host, shared))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)
        self.size = len(self.processes)
        self.peers = [pipe.recv() for pipe in self._pipes]
        for pipe in self._pipes:
            pipe.send(self.peers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def connect(self, generation=0, timeout=PATIENCE):
        self.run(join, generation, timeout)
        return self

    def run(self, function, *args):
        """Run `function` on every rank, and return what each returned."""
        for rank in range(self.size):
            self.start(rank, function, *args)
        outcomes = [self.outcome(rank) for rank in range(self.size)]
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if errors:
            raise BaseExceptionGroup("some ranks failed", errors)
        return outcomes

    def start(self, rank, function, *args):
        self._pipes[rank].send((function.__code__.co_filename, function.__name__, args))

    def outcome(self, rank):
        """Wait for the function started on `rank`, and return its result or its exception."""
        assert self._pipes[rank].poll(PATIENCE), f"rank {rank} hangs"
        return self._pipes[rank].recv()


def join(here, generation=0, timeout=PATIENCE):
    here.connect(generation, timeout)


def in_thread(function, *args, **kwargs):
    """Start `function` in a thread, and return its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


def _serve(pipe, rank, host, shared):
    listener = Listener(host, SECRET, shared_memory=shared)
    pipe.send(listener.endpoint)
    here = Rank(rank, listener, pipe.recv())
    load = functools.cache(runpy.run_path)  # test modules cannot be imported by name
    while True:
        path, name, args = pipe.recv()
        try:
            outcome = load(path)[name](here, *args)
        except BaseException as error:
            where = f"in rank {rank}:\n{traceback.format_exc()}"
            # pytest's own outcomes, such as that of a `raises` that did not, cannot be pickled.
            portable = isinstance(error, Exception | KeyboardInterrupt)
            outcome = error if portable else AssertionError(str(error))
            outcome.add_note(where)
        pipe.send(outcome)
