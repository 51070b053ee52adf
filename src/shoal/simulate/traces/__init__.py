"""Reading a workload trace (a log of submitted jobs) in any of the supported formats."""

from shoal.simulate.traces.model import Reasons, Trace, TraceJob
from shoal.simulate.traces.reading import read_nodes, read_trace

__all__ = ["Reasons", "Trace", "TraceJob", "read_nodes", "read_trace"]
