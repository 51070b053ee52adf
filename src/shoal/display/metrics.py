"""A job's logged values as text."""

from collections.abc import Mapping

from shoal.records.metrics import Value


def metric_rows(metrics: Mapping[str, Value]) -> list[tuple[str, str]]:
    return [(name, format_value(value)) for name, value in metrics.items()]


def format_value(value: Value) -> str:
    """Return a value with six digits, or with all of them if it is a count."""
    number = float(value)
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e15 else f"{number:.6g}"
