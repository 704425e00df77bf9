import os

import pytest

from fieldwise.atomic import atomic_write

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@on_posix
def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere/file", "nowhere does not exist"), (".", "it is a folder")]
)
def test_a_place_that_cannot_hold_the_file_is_named(tmp_path, name, message):
    with pytest.raises(OSError, match=message), atomic_write(tmp_path / name) as temporary:
        temporary.write_text("new")


def test_a_refusal_names_the_file_and_not_its_temporary(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("pathlib.Path.touch", refuse)
    with pytest.raises(PermissionError) as refusal, atomic_write(tmp_path / "file") as temporary:
        temporary.write_text("new")
    assert str(refusal.value) == f"cannot write {tmp_path / 'file'}: Permission denied"
