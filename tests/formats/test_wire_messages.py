"""Every message of protocol 2, with all of its fields set, keeps its tag, keys and values."""

import json

import pytest
from formats.released import losses, read_lines

from shoal.protocol.codec import decode, encode
from shoal.protocol.messages import AnyMessage


@pytest.mark.parametrize("sent", read_lines("messages-2.jsonl"), ids=lambda sent: sent["type"])
def test_a_message_decodes_and_encodes_to_the_same_json(sent):
    message = decode(json.dumps(sent), AnyMessage)
    assert losses(sent, json.loads(encode(message))) == []
