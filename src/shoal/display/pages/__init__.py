"""HTML templates for the dashboard and the simulator's report. All values in them are escaped."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from shoal.display import descriptions
from shoal.display.nodes import node_states
from shoal.display.terminal_text import as_on_terminal
from shoal.util.units import counted, format_duration, format_size

STATIC = Path(__file__).with_name("static")

_environment = Environment(
    loader=PackageLoader(__name__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    clock=descriptions.clock,
    counted=counted,
    duration=format_duration,
    elapsed=descriptions.elapsed,
    element_counts=descriptions.element_counts,
    facts=descriptions.job_details,
    failure_note=descriptions.failure_note,
    last_line=descriptions.last_line,
    on_terminal=as_on_terminal,
    job_mentions=descriptions.job_mentions,
    hours=descriptions.hours,
    node_states=node_states,
    note=descriptions.worker_note,
    percent=descriptions.percent,
    sentence=descriptions.sentence,
    size=format_size,
    workers=descriptions.worker_counts,
)


def render(template: str, **values: object) -> bytes:
    # Names and commands may hold the lone surrogates that stand for bytes which are not UTF-8.
    return _environment.get_template(template).render(values).encode(errors="backslashreplace")
