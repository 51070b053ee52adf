"""Fixtures that write a config file and load it."""

from xml.sax.saxutils import escape

import pytest

from shoal.config import load_config
from shoal.errors import ConfigError


@pytest.fixture
def write(tmp_path):
    """A function that writes a config file: text or bytes as they are, or a dict as YARN's XML.

    The dict's keys may omit the prefix `yarn.scheduler.capacity.`.
    """

    def write(content, name=None):
        is_xml = isinstance(content, dict)
        path = tmp_path / (name or ("scheduler.xml" if is_xml else "cluster.toml"))
        if is_xml:
            properties = "".join(
                f"<property><name>{'' if key.startswith('yarn.') else 'yarn.scheduler.capacity.'}"
                f"{key}</name><value>{escape(str(value))}</value></property>\n"
                for key, value in content.items()
            )
            content = f'<?xml version="1.0"?>\n<configuration>\n{properties}</configuration>\n'
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda content, name=None: load_config(write(content, name))


@pytest.fixture
def queues(load):
    """A function that loads a config and returns its queues by path."""
    return lambda content: {queue.path: queue for queue in load(content).policy.root.walk()}


@pytest.fixture
def refusal(write):
    """A function that loads an invalid config and returns the error message.

    It also checks that the message is one short line that starts with the file's path.
    """

    def refusal(content, name=None):
        path = write(content, name)
        with pytest.raises(ConfigError) as caught:
            load_config(path)
        message = str(caught.value)
        assert message.startswith(f"{path}: ")
        assert "\n" not in message
        assert len(message) < 900
        return message

    return refusal
