"""Every message of protocol 2, with all of its fields set, keeps its tag, keys and values."""

import json

import pytest
from formats.released import HERE, losses, read_lines

from shoal.protocol.codec import decode, encode
from shoal.protocol.messages import AnyMessage

SENT = [sent for path in sorted(HERE.glob("messages-*.jsonl")) for sent in read_lines(path.name)]


@pytest.mark.parametrize("sent", SENT, ids=lambda sent: sent["type"])
def test_a_message_decodes_and_encodes_to_the_same_json(sent):
    message = decode(json.dumps(sent), AnyMessage)
    assert losses(sent, json.loads(encode(message))) == []
