"""Every released name imports from where it did, and takes the arguments that it did.

The documented modules are held to their signatures and members. The others are held to their names.
"""

import inspect
import json
import re
from importlib import import_module

import pytest
from formats.released import HERE, losses

RELEASED = [
    pytest.param(module, names, id=f"{path.stem} {module}")
    for path in sorted(HERE.glob("names-*.json"))
    for module, names in json.loads(path.read_text()).items()
]
EXTRAS = ("torch", "transformers", "lightning")
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "shoal"


def parameters(function):
    """Each parameter's kind, its position if it has one, and its default."""
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        kind = parameter.kind.name.lower()
        name = kind if kind.startswith("var_") else name  # a caller cannot name *args
        found[name] = f"{kind} {position}" if parameter.kind in POSITIONAL else kind
        if parameter.default is not parameter.empty:
            found[name] += f" = {parameter.default!r}"
    return found


def describe(thing):
    """A function's parameters, or a class's constructor, public members and error bases."""
    if inspect.isroutine(thing):
        return {"()": parameters(thing)}
    if not inspect.isclass(thing):
        return {}
    names = {name for base in thing.__mro__ if is_ours(base) for name in vars(base)}
    public = [n for n in names if not n.startswith("_") or n in ("__enter__", "__exit__")]
    found = {name: describe(getattr(thing, name)) for name in public}
    if issubclass(thing, BaseException):
        found["is a"] = {base.__name__: True for base in thing.__mro__[1:-2]}
    if not issubclass(thing, BaseException) or "__init__" in names:
        found["()"] = parameters(thing)
    return found


def new_required_parameters(released, today):
    """Parameters that a released program does not pass, and that have no default."""
    found = [
        name
        for name, text in today.get("()", {}).items()
        if name not in released.get("()", [name]) and " = " not in text and "var_" not in text
    ]
    for member in (released.keys() & today.keys()) - {"()", "is a"}:
        found += new_required_parameters(released[member], today[member])
    return found


@pytest.mark.parametrize(("module", "released"), RELEASED)
def test_a_modules_public_names(module, released):
    if (extra := module.removeprefix("shoal.")) in EXTRAS:
        pytest.importorskip(extra)
    today = {name: describe(getattr(import_module(module), name)) for name in released}
    # A parameter may gain a default: every released call still passes it.
    gained_default = re.compile(r"was '([\w ]+)', and is .\1 = ")
    assert [loss for loss in losses(released, today) if not gained_default.search(loss)] == []
    assert new_required_parameters(released, today) == []


def test_importing_shoal_torch_registers_the_backend():
    distributed = pytest.importorskip("torch.distributed")
    import_module("shoal.torch")
    assert "shoal" in distributed.Backend.backend_list
