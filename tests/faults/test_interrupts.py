"""Ctrl-C and SIGKILL."""

import itertools
import linecache
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import nox
from nox.artifact import folder, weights
from nox.codegen.c import toolchain
from nox.runtime import instance
from tests.faults import support
from tests.faults.support import diary, die, factor_of, note, scaling, start, state_of, status_of, wait_until


def press_ctrl_c_when(condition):
    def watch():
        wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_ctrl_c_ends_an_endless_loop_and_leaves_the_state_as_it_was(target):
    module = nox.compile(diary(), **target)
    note(module, 1, 2)
    main, looks = threading.main_thread().ident, itertools.count()

    def has_looped_a_while():
        frame = sys._current_frames()[main]
        while frame and frame.f_code is not note.__code__:
            frame = frame.f_back
        return frame and next(looks) > 4

    with support.ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        press_ctrl_c_when(has_looped_a_while)
        note(module, 9, iterations=-1)
    assert state_of(module) == ([1, 2], 2)
    assert note(module, 5, iterations=3) == 11


def interrupted(action, files, count):
    """Raises KeyboardInterrupt before the line of that number among those that `action` runs in the files."""
    lines, outer = itertools.count(), sys.gettrace()

    def on_line(frame, event, _):
        # Python takes no signal between the end of a `with` block and its exit, where this line is met again.
        is_exit = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not is_exit and next(lines) == count:
            raise KeyboardInterrupt
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in files else None)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


@pytest.mark.parametrize(
    "options",
    [{}, {"debug": True}, {"arena": torch.empty(1 << 16, dtype=torch.uint8)}, {"backend": "triton"}],
    ids=["c", "debug", "shared arena", "triton"],
)
def test_wherever_an_interrupt_lands_the_state_is_wholly_old_or_wholly_new(options):
    module = nox.compile(diary(), **options)
    files, outcomes = {module.compiled.executable.module.__file__, instance.__file__}, []
    for count in itertools.count():
        module.state = {"seen": torch.tensor([1.0, 2.0]), "count": 2.0}
        if not interrupted(lambda: note(module, 7), files, count):
            break
        outcomes.append([([1, 2], 2), ([7, 1, 2], 3)].index(state_of(module)))
    assert outcomes == sorted(outcomes) and 0 < sum(outcomes) < len(outcomes) / 2


def test_an_interrupt_during_the_last_kernels_comes_before_the_commit():
    with nox.Graph(state_tensors={"total": nox.Tensor("total", (4,))}) as graph:
        graph.set_state("total", graph.get_state("total") + 1)
    module = nox.compile(graph)
    forward = module.instance._versions[None]
    kernels = forward.__closure__[forward.__code__.co_freevars.index("run_0")]
    run = kernels.cell_contents
    kernels.cell_contents = lambda: (run(), signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        module()
    assert module.state["total"].tolist() == [0] * 4


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    """A file whose presence stalls the C compiler, which then writes the id of a child process into it."""
    flag, script = tmp_path / "stall", tmp_path / "cc"
    stall = f'case "$*" in *" -c "*) if [ -e {flag} ]; then sleep 100 & echo $! > {flag}; wait; exit 1; fi;; esac'
    script.write_text(f'#!/bin/sh\n{stall}\nexec {" ".join(toolchain.find_compiler())} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    flag.touch()
    return flag


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ctrl_c_ends_a_build_and_its_compilers_and_leaves_nothing(cache, temporary, stalled):
    with support.ctrl_c_works(), pytest.raises(KeyboardInterrupt):
        press_ctrl_c_when(stalled.read_text)
        nox.compile(scaling())
    wait_until(lambda: not is_running(int(stalled.read_text())), seconds=20)
    assert not [*temporary.iterdir(), *cache.iterdir()]
    stalled.unlink()
    assert factor_of(nox.compile(scaling())) == 2


def test_the_next_build_removes_what_a_killed_one_left_but_not_what_a_running_one_uses(cache, temporary, stalled):
    child = start(nox.compile, scaling())
    wait_until(stalled.read_text)
    compiler, debris = int(stalled.read_text()), list(temporary.iterdir())
    stalled.unlink()
    try:
        assert factor_of(nox.compile(scaling(3))) == 3
        assert list(temporary.iterdir()) == debris != []
    finally:
        os.kill(child, signal.SIGKILL)
        os.kill(compiler, signal.SIGKILL)
    assert status_of(child) == -signal.SIGKILL
    assert factor_of(nox.compile(scaling())) == 2
    assert not list(temporary.iterdir())


def test_a_kill_while_an_entry_is_written_leaves_no_entry(cache, temporary):
    def child():
        os.replace = die
        nox.compile(scaling())

    assert status_of(start(child)) == -signal.SIGKILL
    assert [path.is_dir() for path in cache.iterdir()] == [True]
    assert factor_of(nox.compile(scaling())) == 2
    assert sorted(path.suffix for path in cache.iterdir()) == [".library", ".py"]


def die_after(owner, name, calls=1):
    original, count = getattr(owner, name), itertools.count(1)
    setattr(owner, name, lambda *arguments: (original(*arguments), next(count) == calls and die())[0])


@pytest.mark.parametrize(
    ("moment", "swaps_at_once", "survivor"),
    [
        ((weights, "write"), True, 2),
        ((folder.Writer, "finish"), True, 2),
        ((folder, "_exchange"), True, 3),
        ((Path, "rename", 1), False, 2),
        ((Path, "rename", 2), False, 3),
    ],
)
def test_a_kill_during_a_save_leaves_one_whole_artifact(moment, swaps_at_once, survivor, tmp_path, monkeypatch):
    if not swaps_at_once:
        monkeypatch.setattr(folder, "_RENAME_EXCHANGE", -1)
    path, new = tmp_path / "model.nox", nox.compile(scaling(3))
    nox.compile(scaling()).save(path)
    (path / "notes.txt").write_text("mine")
    assert status_of(start(lambda: (die_after(*moment), new.save(path)))) == -signal.SIGKILL
    assert factor_of(nox.load(path)) == survivor and len(list(tmp_path.iterdir())) == 2
    new.save(path)
    assert factor_of(nox.load(path)) == 3 and (path / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_during_a_first_save_leaves_no_artifact(tmp_path):
    path, module = tmp_path / "model.nox", nox.compile(scaling())
    assert status_of(start(lambda: (die_after(weights, "write"), module.save(path)))) == -signal.SIGKILL
    with pytest.raises(nox.ModelError, match="does not exist"):
        nox.load(path)
    module.save(path)
    assert list(tmp_path.iterdir()) == [path]
