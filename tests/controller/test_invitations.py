"""Who may join with an invitation, what is stored of it, and which versions are refused."""

import json

import pytest

from shoal.controller.api.invitations import Invitations, check_versions
from shoal.errors import Forbidden, InvalidArgument, NotFound, Unauthenticated, Unavailable
from shoal.protocol.joining import JoinToken, Machine, Versions, digest, invitation_id

OLD, NEW = Machine("n1.lab.example", "key 1"), Machine("n1.lab.example", "key 2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "invitations.json"


def test_after_its_expiry_only_a_machine_that_joined_comes_back(path):
    invitations = Invitations(path)
    secret, _ = invitations.create("admin", 60, now=0)
    invitations.check(secret, NEW, now=59)
    invitations.note_join(secret, OLD, now=59)
    invitations.create("admin", 60, now=1e9)  # which forgets old invitations that nobody used

    restarted = Invitations(path)
    restarted.check(secret, OLD, now=1e9)
    with pytest.raises(Unauthenticated, match="has expired"):
        restarted.check(secret, NEW, now=60)
    assert [(each.state, each.nodes) for each in restarted.listed(1e9)] == [
        ("expired", [OLD.node]),
        ("open", []),
    ]
    assert secret not in path.read_text()
    assert OLD.key not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


def test_a_revoked_invitation_admits_nobody_but_lets_its_nodes_leave(path):
    invitations = Invitations(path)
    (secret, made), (other, _) = (invitations.create("admin", 60, now=0) for _ in "12")
    invitations.note_join(secret, OLD, now=0)
    assert invitation_id(f" {secret}\n") == invitation_id(made.id) == made.id
    invitations.revoke(made.id, now=1)

    restarted = Invitations(path)
    for machine in OLD, NEW:
        with pytest.raises(Unauthenticated, match="revoked"):
            restarted.check(secret, machine, now=2)
    restarted.check(other, OLD, now=2)
    assert restarted.node_of(secret, OLD) == OLD.node
    with pytest.raises(Unauthenticated, match="has not joined"):
        restarted.node_of(secret, NEW)
    with pytest.raises(NotFound):
        restarted.revoke("00000000", now=2)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), 366 * 86400])
def test_a_lifetime_out_of_range_is_refused(path, seconds):
    with pytest.raises(InvalidArgument, match="at most 365d"):
        Invitations(path).create("admin", seconds, now=0)


def test_format_1_opens_and_a_later_or_damaged_file_is_refused(path):
    record = {"digest": digest("s"), "created_by": "admin", "expires": 9, "revoked": False}
    record["nodes"] = {digest(OLD.key): "n1-0"}
    path.write_text(json.dumps({"format": 1, "invitations": [record]}))
    assert Invitations(path).node_of("s", OLD) == "n1-0"
    for text, remedy in ('{"format": 2}', "Upgrade shoal"), ("{", "Restore it"):
        path.write_text(text)
        with pytest.raises(Unavailable, match=remedy):
            Invitations(path)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (Versions("0.2.0", "3.12.1", "2.61.0"), "has shoal 0.2.0.*has shoal 0.1.0.*that release"),
        (Versions("0.1.0", "3.12.2", "2.61.0"), "has Python 3.12.2.*Python 3.12.1.*that Python"),
        (Versions("0.1.0", "3.12.1", "2.52.0"), "pip install ray==2.61.0"),
    ],
)
def test_another_version_is_refused_with_the_remedy(machine, expected):
    cluster = Versions("0.1.0", "3.12.1", "2.61.0")
    check_versions(cluster, cluster)
    with pytest.raises(Forbidden, match=expected):
        check_versions(cluster, machine)


@pytest.mark.parametrize("text", ["", "shoal_" + "a" * 43, "shoal_join_" + "a" * 42])
def test_a_users_token_or_a_cut_one_is_no_invitation(text):
    with pytest.raises(InvalidArgument, match="Copy the whole line"):
        JoinToken.parse(text)
