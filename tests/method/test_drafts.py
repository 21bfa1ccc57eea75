import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import search
from cdcls import InputError
from cdcls.storage import atomic_write, require_empty_folder
from tests.toys import cli

WRITER = """
import sys
from pathlib import Path
from cdcls.storage import atomic_write
with atomic_write(Path(sys.argv[1])) as draft:
    draft.mkdir()
    (draft / "weights").write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def write_folder(path, text, **options):
    with atomic_write(path, **options) as draft:
        draft.mkdir()
        (draft / "weights").write_text(text)


def test_the_next_writer_removes_a_killed_writers_draft_but_not_a_living_ones(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "first"], **pipes) as writer:
        writer.stdout.readline()
        write_folder(tmp_path / "second", "whole")
        assert len(list(tmp_path.glob(".first.*.partial"))) == 1
        writer.kill()
    write_folder(tmp_path / "third", "whole")
    assert sorted(os.listdir(tmp_path)) == ["second", "third"]


def test_a_draft_of_unknown_owner_stays_for_a_day_and_other_folders_for_ever(tmp_path):
    stay = [".a.0123abcd-1-0123abcd.partial", ".download.partial"]
    go = [".b.0123abcd-1-0123abcd.partial", ".c.0123abcd.partial"]
    for name in stay + go:
        (tmp_path / name).mkdir()
    for name in [stay[1], *go]:
        os.utime(tmp_path / name, (time.time() - 25 * 3600,) * 2)
    write_folder(tmp_path / "model", "whole")
    assert sorted(os.listdir(tmp_path)) == [*stay, "model"]


def test_a_folder_is_replaced_only_by_a_whole_one(tmp_path, monkeypatch):
    folder, rename = tmp_path / "model", Path.rename
    write_folder(folder, "old")
    (folder / "notes").write_text("mine")

    def failing(source, target):
        if source.parent.suffix == ".partial":
            raise OSError("gone")
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(Path, "rename", failing)
        write_folder(folder, "new", replace_folder=True)
    assert (folder / "weights").read_text() == "old" and sorted(os.listdir(folder)) == ["notes", "weights"]
    write_folder(folder, "new", replace_folder=True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"weights": "new", "notes": "mine"}
    assert os.listdir(tmp_path) == ["model"]


def test_a_folder_that_exists_stays_itself(tmp_path, monkeypatch):
    """As a mount point must. A new disk has a lost+found."""
    (folder := tmp_path / "disk").mkdir(mode=0o700)
    (folder / "lost+found").mkdir()
    monkeypatch.chdir(folder)
    before = folder.stat()
    require_empty_folder(Path())
    write_folder(Path(), "old")
    write_folder(folder, "new", replace_folder=True)
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert Path("weights").read_text() == "new" and sorted(os.listdir()) == ["lost+found", "weights"]
    with pytest.raises(OSError, match="not empty"):
        write_folder(folder, "unasked")


@pytest.mark.parametrize("address", ["s3://bucket/run", "https://host/run", "me@host:/run"])
def test_an_address_is_refused_before_anything_is_written(toys, tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    for arguments in [
        ["fit", toys.near, "--model", toys.backbone, "--out", address],
        ["fit", address, "--model", toys.backbone, "--out", "model"],
        ["search", "demo", "--out", address],
        ["search", "demo", "--out", "run", "--set", f"source={address}"],
        ["status", address],
        ["evaluate", address, "--data", toys.near],
        ["export", toys.backbone, "--out", address],
        ["analyze", toys.backbone, "--source", toys.near, "--out", address],
        ["predict", toys.backbone, address],
        ["data", "check", toys.near, "--contact-sheet", address],
        ["data", "check", toys.near, "--images", address],
    ]:
        assert "is an address" in cli(*arguments, status=2).err
    with pytest.raises(InputError, match="is an address"):
        search.run("demo", address)
    assert not os.listdir()
