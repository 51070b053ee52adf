"""Time a chain of dependencies against a real `shoal up`: `python -m benchmarks.chains`.

Each job is `true`, and is `--after` the one before it. The first is held until all are submitted,
so the first links run while nearly the whole chain waits, and the last while none of it does.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from itertools import pairwise

from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    count = parser.parse_args(argv).jobs
    with shoal_up() as cluster:
        client = cluster.client
        chain = [client.submit(["true"], hold=True)]
        while len(chain) < count:
            chain.append(client.submit(["true"], after=chain[-1]))
        client.release(chain[0])
        client.wait(chain[-1])
        ended = client.jobs(history=None)
    in_order = all(b.started_at >= a.finished_at for a, b in pairwise(ended))
    if not in_order or [job.state for job in ended] != ["succeeded"] * count:
        sys.exit("the chain did not run whole and in order")
    links = [1000 * (b.finished_at - a.finished_at) for a, b in pairwise(ended)]
    fifths = [statistics.median(links[i * count // 5 : (i + 1) * count // 5]) for i in range(5)]
    print_figure(f"a link of a chain of {count:,}, by fifths of it, ms", fifths)
    print_figure("  the slowest fifth, over the fastest", [max(fifths) / min(fifths)], below=1.5)


if __name__ == "__main__":
    main(sys.argv[1:])
