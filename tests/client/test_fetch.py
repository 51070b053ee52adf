"""Copying from a folder that changes meanwhile, or whose node lists names that it must not."""

import os

import pytest
from msgspec.structs import replace

from shoal.client.fetch import fetch
from shoal.errors import InvalidArgument, Unavailable
from shoal.node import shipped_files
from shoal.protocol.file_part import FilePart


class Node:
    """A stand-in for the connection, which reads a real folder and then calls `after_read`."""

    def __init__(self, folder):
        self.folder = folder
        self.after_read = lambda asked, info: None

    def call(self, *_, body, retry):
        info, data = shipped_files.read_shipped(self.folder, body)
        return FilePart(self.after_read(body, info) or info, "n", [], data)

    def fetch(self, path):
        return fetch(self, "1", path, self.folder.with_name("copy"), None)

    def replace_file(self, data):
        (self.folder / "new").write_bytes(data)
        (self.folder / "new").replace(self.folder / "file")


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped_files, "FILE_CHUNK_BYTES", 4)
    monkeypatch.setattr(shipped_files, "NAMES_PER_PAGE", 2)
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped/file").write_bytes(b"0123456789")
    os.utime(tmp_path / "shipped/file", (1, 1))
    return Node(tmp_path / "shipped")


def test_a_folder_of_several_pages_arrives_whole(node):
    for name in "abcde":
        (node.folder / name).write_text(name * 8)
    copy = node.fetch(".")
    expected = {name: name * 8 for name in "abcde"} | {"file": "0123456789"}
    assert {path.name: path.read_text() for path in copy.iterdir()} == expected
    assert (copy / "file").stat().st_mtime == 1


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("new", [b"abcdefghij", b"ab"])
def test_a_file_that_is_saved_anew_is_no_mixture(node, new, is_in_place):
    changes = [(node.folder / "file").write_bytes if is_in_place else node.replace_file]

    def change_once(*_):
        if changes:
            changes.pop()(new)

    node.after_read = change_once
    assert node.fetch("file").read_bytes() == new


def test_a_file_that_grows_is_copied_as_it_first_was(node, caplog):
    def append(*_):
        with (node.folder / "file").open("ab") as file:
            file.write(b"and more")

    node.after_read = append
    assert node.fetch("file").read_bytes() == b"0123456789"
    assert "while it was copied" in caplog.text


def test_a_copy_that_fails_leaves_the_earlier_one(node, tmp_path):
    (tmp_path / "copy").write_text("earlier")
    node.after_read = lambda *_: (node.folder / "file").unlink(missing_ok=True)
    with pytest.raises(Unavailable, match="replaced or deleted"):
        node.fetch("file")
    assert (tmp_path / "copy").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["copy", "shipped"]


@pytest.mark.parametrize("name", ["..", "../x", "/x", "", ".", "a\0"])
def test_a_listed_name_cannot_leave_the_destination(node, tmp_path, name):
    node.after_read = lambda _, info: replace(info, names=[name])
    with pytest.raises(Unavailable, match="no file's name"):
        node.fetch(".")
    assert os.listdir(tmp_path / "copy") == []


def test_a_job_cannot_swap_its_folder_for_a_link(node, tmp_path):
    node.folder.rename(tmp_path / "elsewhere")
    node.folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidArgument, match="leads out"):
        node.fetch("file")
