"""Reading a config file and parsing it as TOML or Hadoop XML, with limits on size and depth."""

import re
import tomllib
from pathlib import Path
from typing import Any

from defusedxml import DefusedXmlException, ElementTree

from shoal.config.error_messages import shown
from shoal.errors import ConfigError
from shoal.util.units import format_size

MAX_BYTES = 8 << 20
# A key with very many dotted parts is refused, because tomllib takes quadratic time to parse it.
_OVERLONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
)
_TOO_DEEP = "its tables or lists are nested too deeply. Flatten them."


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot be read ({cause}). Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"a config may have at most {format_size(MAX_BYTES)}. Check the path.")
    return data


def parse_toml(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError("this is not UTF-8 text. Save it as UTF-8.") from None
    if _OVERLONG_KEY.search(text):
        raise ConfigError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = shown(text.split("\n")[int(place[1]) - 1].strip()) if place else "it"
        raise ConfigError(
            f"not valid TOML: {error}. Mend {line}: each key is set once, as in "
            'capacity = 12.5, grace = "15s" or enabled = true.'
        ) from None


def parse_properties(data: bytes) -> dict[str, str]:
    """Return the properties of a Hadoop XML file by name.

    Values keep their spaces, because in an ACL a space separates users from groups.
    """
    try:
        root = ElementTree.fromstring(data.lstrip())
    except DefusedXmlException:
        raise ConfigError("XML entities are not read. Write their values in place.") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ConfigError(f"not valid XML: {error}. Mend it there.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "configuration":
        raise ConfigError(
            f"it starts with {shown(root.tag)}, not <configuration>. Give a capacity-scheduler.xml."
        )
    if root.find(".//include") is not None:
        raise ConfigError(
            "<xi:include> is not followed. Remove it, and name both files in a TOML config: "
            'yarn = ["a.xml", "b.xml"].'
        )
    properties = {}
    for element in root.iter("property"):
        names, values = element.findall("name"), element.findall("value")
        name = (element.findtext("name") or element.get("name", "")).strip()
        if len(names) > 1 or len(values) > 1 or any(len(part) for part in names + values):
            raise ConfigError(f"{name}: give each <property> one plain <name> and one <value>.")
        if value := element.findtext("value") or element.get("value"):
            if not name:
                raise ConfigError(f"the <property> with value {shown(value)} needs a <name>.")
            properties[name] = value
    return properties
