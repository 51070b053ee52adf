"""Reading the jobs of a trace, in any of its formats."""

from shoal.simulate.traces.model import Reasons, Trace, TraceJob
from shoal.simulate.traces.reading import read_nodes, read_trace

__all__ = ["Reasons", "Trace", "TraceJob", "read_nodes", "read_trace"]
