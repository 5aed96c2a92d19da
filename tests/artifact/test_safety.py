"""Damage gives an error, never a crash, and saving destroys nothing."""

import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nox
from nox.artifact import folder, weights
from nox.runtime.cpu import native
from tests.faults.support import diary
from tests.support import trace


def adder(amount):
    return nox.compile(trace(lambda x: x + torch.arange(64.0) * amount, (64,)))


def amount_in(module):
    return module(torch.zeros(64))["y0"][1].item()


@pytest.fixture
def path(tmp_path):
    adder(1).save(tmp_path / "model.nox")
    return tmp_path / "model.nox"


def flipped(data):
    return data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]


@pytest.mark.parametrize("harm", [flipped, lambda data: data[: len(data) // 2], lambda data: b"", None])
def test_harm_to_any_file_is_found_and_named(path, harm):
    files = [each for each in path.rglob("*") if each.is_file()]
    assert len(files) >= 7
    for file in files:
        data = file.read_bytes()
        file.write_bytes(harm(data)) if harm else file.unlink()
        with pytest.raises(nox.ModelError, match=file.name):
            nox.load(path)
        file.write_bytes(data)
    assert amount_in(nox.load(path)) == 1


def test_a_rebuild_still_checks_the_weights(path):
    file = path / "cpu" / "weights.safetensors"
    file.write_bytes(flipped(file.read_bytes()))
    with pytest.raises(nox.ModelError, match=r"weights\.safetensors"):
        nox.load(path, rebuild=True)


def test_the_manifest_may_be_reformatted_but_not_changed(path):
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest, indent=8), encoding="utf-8-sig", newline="\r\n")
    assert amount_in(nox.load(path)) == 1
    manifest["signature"]["outputs"][0]["dtype"] = "int8"
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(nox.ModelError, match=r"manifest\.json does not match"):
        nox.load(path)


def test_a_newer_format_asks_for_a_newer_nox(path):
    (path / "manifest.json").write_text(json.dumps({"kind": "nox artifact", "format": folder.FORMAT + 1}))
    with pytest.raises(nox.UnsupportedError, match="upgrade nox"):
        nox.load(path)


def test_missing_instructions_are_named(path, monkeypatch):
    monkeypatch.setattr(native, "cpu_features", frozenset)
    with pytest.raises(nox.DeviceError, match="lacks what the module was built for"):
        nox.load(path)


def test_what_is_no_artifact_says_what_it_is(path):
    for wrong, problem in [
        (path / "absent", "does not exist"),
        (path / "module.py", "a file"),
        (path.parent, "no nox"),
    ]:
        with pytest.raises(nox.ModelError, match=problem):
            nox.load(wrong)
    with pytest.raises(nox.InputError, match="threads"):
        nox.load(path, threads=0)
    with pytest.raises(nox.DeviceError, match="device='cuda'"):
        nox.load(path, device="cuda")


@pytest.mark.parametrize("swaps_at_once", [True, False])
def test_replacing_keeps_running_modules_and_the_users_files(path, swaps_at_once, monkeypatch):
    if not swaps_at_once:
        monkeypatch.setattr(folder, "_RENAME_EXCHANGE", -1)  # refused, as by a file system that lacks it
    running = nox.load(path)
    (path / "cpu" / "notes.txt").write_text("mine")
    adder(2).save(path)
    assert (amount_in(running), amount_in(nox.load(path))) == (1, 2)
    assert (path / "cpu" / "notes.txt").read_text() == "mine"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("rebuild", [False, True])
def test_a_load_that_a_save_overtakes_gives_one_whole_artifact(path, rebuild, monkeypatch):
    read, waiting = weights.read, [adder(2)]

    def overtaken(*arguments):
        if waiting:
            waiting.pop().save(path)
        return read(*arguments)

    monkeypatch.setattr(weights, "read", overtaken)
    assert amount_in(nox.load(path, rebuild=rebuild)) == 2


def test_a_save_takes_no_file_of_the_save_before_it_for_the_users(path, monkeypatch):
    first, second, strangers_in = nox.compile(diary()), adder(2), folder._strangers_in

    def must_be_locked(target):
        with pytest.raises(BlockingIOError):
            fcntl.flock(handle := os.open(target, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(handle)
        return strangers_in(target)

    monkeypatch.setattr(folder, "_strangers_in", must_be_locked)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda module: module.save(path), [first, second] * 6))
    second.save(path)
    files = {each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file()}
    assert files == {"manifest.json", *folder.Reader(path).manifest["files"]}
    assert amount_in(nox.load(path)) == 2 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("key", ["versions", "targets", "weights"])
def test_a_sealed_manifest_with_an_empty_part_is_refused(path, key):
    manifest = json.loads((path / "manifest.json").read_text())
    manifest[key].clear()
    (path / "manifest.json").write_text(json.dumps(manifest | {"checksum": folder._seal(manifest)}))
    with pytest.raises(nox.ModelError, match=key):
        nox.load(path)


def test_a_failed_save_leaves_the_old_artifact(path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(weights, "write", full_disk)
    with pytest.raises(nox.InputError, match="No space left"):
        adder(2).save(path)
    assert amount_in(nox.load(path)) == 1
    assert list(path.parent.iterdir()) == [path]


def test_saving_refuses_what_is_not_its_own(path, monkeypatch):
    module = nox.load(path)
    shutil.copytree(path, site := path.with_name("site"))
    (site / "manifest.json").write_text('{"name": "a web app"}')
    for taken in (site, site / "module.py", path.parent):
        with pytest.raises(nox.InputError, match="is no nox artifact"):
            module.save(taken)
    assert (site / "module.py").read_text() == module.source
    path.with_name("loop").symlink_to("loop")
    for impossible in (path.with_name("loop"), "a\0b"):
        with pytest.raises(nox.InputError):
            module.save(impossible)
    monkeypatch.chdir(path)
    with pytest.raises(nox.InputError, match="current"):
        module.save(".")


def test_saving_through_a_link_replaces_what_it_points_to(path):
    (link := path.with_name("latest")).symlink_to(path)
    adder(2).save(link)
    assert link.is_symlink() and amount_in(nox.load(path)) == 2


def test_a_missing_file_is_not_blamed_on_the_manifest(path):
    (path / "cpu" / "runs.c").unlink()
    with pytest.raises(nox.ModelError, match=r"^the artifact '[^']*' is damaged: cpu/runs.c"):
        nox.load(path)
