"""A `shoal.iterate` script into which tests inject faults: `python trainer.py SETTINGS_JSON`.

It runs in a test's directory. Each worker logs what it does to `journal`, a JSON object a line.
A fault is {"at": point, ...conditions}; it fires once in the whole job, and is journalled first.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

SETTINGS = json.loads(sys.argv[1]) if __name__ == "__main__" else {}
WORKER = int(os.environ.get("SHOAL_WORKER", 0))
ATTEMPT = int(os.environ.get("SHOAL_RESTARTS", 0))


def record(what, **facts):
    line = json.dumps({"what": what, "worker": WORKER, "attempt": ATTEMPT, **facts})
    with open("journal", "a") as journal:
        journal.write(line + "\n")


def read_journal(directory, what):
    path = Path(directory, "journal")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["what"] == what]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def fault_point(point, **facts):
    """Inject each configured fault whose conditions match this point and has not fired yet."""
    facts |= {"at": point, "worker": WORKER, "attempt": ATTEMPT}
    for number, fault in enumerate(SETTINGS.get("faults", [])):
        conditions = {key: value for key, value in fault.items() if key not in ("do", "after")}
        if any(facts.get(key) != value for key, value in conditions.items()):
            continue
        if "after" in fault and not Path(f"fired-{fault['after']}").exists():
            continue
        try:
            os.close(os.open(f"fired-{number}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            continue
        record("fault", number=number, pid=os.getpid())
        inject_fault(fault.get("do", "kill"), number)


def inject_fault(action, number):
    if action == "raise":
        raise ZeroDivisionError("planted")
    if action == "exit 0":
        os._exit(0)
    if action == "pause":
        wait_for(Path(f"resume-{number}").exists)
        return
    if action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    if action == "kill together":
        together = sum(fault.get("do") == action for fault in SETTINGS["faults"])
        wait_for(lambda: len(read_journal(".", "fault")) >= together)
    if action == "fork and kill" and os.fork() == 0:
        os.setsid()
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


def digest(state):
    import numpy as np

    parts = [np.asarray(state[key]).tobytes() for key in sorted(state)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def spread_values(partition, size):
    """Return values of such varied magnitudes that almost any other order of sums differs."""
    import numpy as np

    rng = np.random.default_rng(partition)
    return (rng.standard_normal(size) * 10.0 ** rng.integers(-3, 4, size)).astype(np.float32)


def watch_transfers(position):
    """Patch `Mesh` to add fault points in the middle of transfers, outside any user function."""
    from shoal.collective import Mesh
    from shoal.collective.algorithms.tree_allreduce import TreeAllreduce, _Stage

    def watched(send):
        def watched_send(*args):
            send(*args)
            fault_point("reduce", **position)

        return watched_send

    def watched_offer(tree, total, cuts, takers):
        if len(takers) > 1:
            fault_point("broadcast", **position)
        offer(tree, total, cuts, takers)

    _Stage._send_through, _Stage.post = watched(_Stage._send_through), watched(_Stage.post)
    offer, TreeAllreduce._offer = TreeAllreduce._offer, watched_offer

    def patch(name, point):
        original = getattr(Mesh, name)

        def method(mesh, *args):
            if name == "broadcast" and len(args[0]) > 1:
                half = len(args[0]) // 2
                original(mesh, args[0][:half], args[1])
                fault_point(point, **position)
                return original(mesh, args[0][half:], args[1])
            result = original(mesh, *args)
            fault_point(point, **position)
            return result

        setattr(Mesh, name, method)

    patch("send", "reduce")
    patch("recv_combine", "reduce")
    patch("broadcast", "broadcast")
    patch("broadcast_message", "message")


def train(call, position):
    import numpy as np

    import shoal

    size = SETTINGS.get("size", 1000)

    def load(partition):
        record("load", call=call, partition=partition)
        fault_point("load", call=call, partition=partition)
        return spread_values(partition + 100 * call, size)

    def gradient(state, data):
        context = shoal.current()
        position.update(call=call, iteration=context.iteration)
        record("map", partition=context.partition, **position)
        fault_point("map", partition=context.partition, **position)
        time.sleep(
            SETTINGS.get("map_seconds", 0) * SETTINGS.get("slowness", {}).get(str(WORKER), 1)
        )
        noise = context.rng.standard_normal(size, np.float32)
        return {"g": data * np.cos(state["w"]) + noise, "count": 1}

    def update(state, total):
        record("update", **position)
        fault_point("update", **position)
        release_file = SETTINGS.get("slow_until")
        if release_file and not Path(release_file).exists():
            time.sleep(0.02)
        state["w"] -= np.float32(0.01) * total["g"]
        state["seen"] += total["count"]
        done = shoal.current().iteration + 1 == SETTINGS.get("done_at") or Path("enough").exists()
        return shoal.Done(state) if done else state

    def add(left, right):
        left["g"] += right["g"]
        return {"g": left["g"], "count": left["count"] + right["count"]}

    options = {"partitions": 8, "iterations": 12, **SETTINGS.get("options", {})}
    return shoal.iterate(
        {"w": np.zeros(size, np.float32), "seen": 0},
        load=load,
        map=gradient,
        reduce=add if SETTINGS.get("reducer") else "sum",
        update=update,
        **options,
    )


def main():
    fault_point("start")
    position = {}
    if any(f["at"] in ("reduce", "broadcast", "message") for f in SETTINGS.get("faults", [])):
        watch_transfers(position)
    for call in range(SETTINGS.get("calls", 1)):
        result = train(call, position)
        fault_point("after", call=call, leader=result.is_leader)
        record(
            "result",
            call=call,
            digest=digest(result.state),
            rounds=result.iterations,
            leader=result.is_leader,
        )


if __name__ == "__main__":
    main()
