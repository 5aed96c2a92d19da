"""Whatever has happened to the cache, the result is right or the error is clear."""

import errno
import os
import resource
import shutil
import signal
import stat
import warnings
from pathlib import Path

import pytest

import nox
from nox.codegen.c import toolchain
from nox.runtime import cache as disk
from tests.faults.support import factor_of, in_child, scaling, start, status_of

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def builds(graph=None, **options):
    module = nox.compile(graph or scaling(), **options)
    assert factor_of(module) == 2
    return module.stats.compilations


def size_of(cache):
    return sum(path.stat().st_size for path in cache.iterdir())


@pytest.mark.parametrize("limit", ["2G", "20K"])
def test_many_processes_fill_one_cache(cache, limit, monkeypatch):
    def work(first):
        with warnings.catch_warnings(action="error"):
            for factor in (first, 5 - first):
                assert factor_of(nox.compile(scaling(factor))) == factor

    monkeypatch.setenv("NOX_CACHE_SIZE", limit)
    nox.plan(scaling())  # so that the children need import nothing
    assert list(map(status_of, [start(work, 2 + i % 2) for i in range(4)])) == [0] * 4
    assert size_of(cache) <= disk.limit_bytes() and all(path.is_file() for path in cache.iterdir())
    assert limit == "20K" or builds() == 0


def replaced(make):
    return lambda path, other: (path.unlink(), make(path, other))


HARMS = {
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "garbage": lambda path, _: path.write_bytes(os.urandom(path.stat().st_size)),
    "another entry": lambda path, other: shutil.copy(other, path),
    "a folder": replaced(lambda path, _: (path / "inner").mkdir(parents=True)),
    "a pipe": replaced(lambda path, _: os.mkfifo(path)),
    "a link": replaced(lambda path, other: path.symlink_to(other)),
    "open to others": lambda path, _: path.chmod(0o666),
    "given away": lambda path, _: os.chown(path, NOBODY, NOBODY) if os.geteuid() == 0 else path.chmod(0o620),
}


def test_a_damaged_entry_is_built_again_and_running_modules_go_on(cache):
    nox.compile(scaling(3))
    others = {path.suffix: path for path in cache.iterdir()}
    running = nox.compile(scaling())
    entries = set(cache.iterdir()) - set(others.values())
    for name, harm in HARMS.items():
        for path in entries:
            harm(path, others[path.suffix])
        assert factor_of(running) == 2, name
        assert (builds(), builds()) == (1, 0), name
    assert nox.compile(scaling(3)).stats.compilations == 0


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_module_outlives_the_cache(cache, backend):
    module = nox.compile(scaling(7), backend=backend)
    shutil.rmtree(cache)
    assert factor_of(module) == factor_of(module.clone()) == 7


def fill(monkeypatch, *folders):
    """Writes in these folders stop half way."""
    write = Path.write_bytes

    def until_full(path, data):
        if not any(map(path.is_relative_to, folders)):
            return write(path, data)
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", until_full)


def test_a_full_cache_gives_a_warning_and_a_working_module(cache, temporary, monkeypatch):
    fill(monkeypatch, cache)
    with pytest.warns(UserWarning, match="No space left.*NOX_CACHE_DIR"):
        assert builds() == 1
    assert not [*cache.iterdir(), *temporary.iterdir()]


@pytest.mark.filterwarnings("ignore:nox cannot write")
def test_with_no_room_anywhere_loading_says_so(cache, temporary, tmp_path, monkeypatch):
    nox.compile(scaling()).save(tmp_path / "model.nox")
    disk._libraries.clear()
    fill(monkeypatch, cache, temporary)
    with pytest.raises(nox.CompileError, match=r"No space left.*NOX_CACHE_DIR"):
        nox.load(tmp_path / "model.nox")


@pytest.mark.parametrize("options", [{}, {"arch": "sm_90"}], ids=str)
def test_a_temporary_folder_with_no_room_fails_the_build_clearly(cache, temporary, options):
    def child():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))  # which binds the compiler too
        try:
            with pytest.raises(nox.CompileError, match=r"C compiler failed|TMPDIR"):
                nox.compile(scaling(), **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    nox.plan(scaling(), **options)
    in_child(child)
    assert not [*cache.iterdir(), *temporary.iterdir()]


def test_a_missing_temporary_folder_is_named(cache, temporary):
    temporary.rmdir()
    with pytest.raises(nox.CompileError, match="TMPDIR"):
        nox.compile(scaling())


def test_a_read_only_cache_gives_a_warning_and_a_working_module(cache, temporary, monkeypatch):
    cache.mkdir(0o500)
    if os.geteuid() == 0:
        # Root may write anywhere, and any other user may be unable to read the source, Python or the compiler.
        # So root gets the answer that a read-only mount would give.
        access = os.access
        monkeypatch.setattr(
            os, "access", lambda path, mode: access(path, mode) and not (mode & os.W_OK and cache.samefile(path))
        )
    with pytest.warns(UserWarning, match="read-only"):
        assert builds() == 1
    assert not list(cache.iterdir())


def test_the_cache_and_its_entries_are_private_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        builds()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700, 0o600}
    cache.chmod(0o777)
    assert builds() == 0 and stat.S_IMODE(cache.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "spoil",
    [
        lambda cache: cache.chmod(0o1777),
        lambda cache: (cache.chmod(0o770), (cache / "notes.txt").touch()),
        pytest.param(lambda cache: os.chown(cache, NOBODY, NOBODY), marks=as_root),
        pytest.param(
            lambda cache: (cache.symlink_to(cache.rename(f"{cache}2")), os.lchown(cache, NOBODY, NOBODY)), marks=as_root
        ),
    ],
)
def test_a_folder_that_others_control_is_neither_used_nor_changed(cache, spoil):
    disk.write(name := f"nox_{disk.key_of('planted')}", b"planted")
    spoil(cache)
    before = cache.stat().st_mode, set(cache.iterdir())
    with pytest.warns(UserWarning, match="others can write|another user"):
        assert disk.read(name) is None
    disk.write(f"nox_{disk.key_of('new')}", b"new")
    assert (cache.stat().st_mode, set(cache.iterdir())) == before


def test_the_users_own_link_is_followed(cache, tmp_path):
    (tmp_path / "real").mkdir(0o700)
    cache.symlink_to(tmp_path / "real")
    assert disk.folder().samefile(tmp_path / "real")


def test_the_key_holds_source_flags_toolchain_and_cpu(cache, monkeypatch):
    compiler = " ".join(toolchain.find_compiler())
    assert (builds(), builds()) == (1, 0)
    assert nox.compile(scaling(3)).stats.compilations == 1
    assert (builds(arch="portable"), builds(arch="portable")) == (1, 0)
    monkeypatch.setenv("CC", f"{compiler} -mtune=native")
    assert (builds(), builds()) == (1, 0)
    best = toolchain.architectures([])
    monkeypatch.setattr(toolchain, "cpu_features", lambda: frozenset([toolchain.machine()]))
    assert builds() == (0 if toolchain.architectures([]) == best else 1)
    identity, openmp = toolchain.probe(toolchain.find_compiler())
    monkeypatch.setattr(toolchain, "probe", lambda _: (f"{identity}, patched", openmp))
    assert builds() == 1


def test_the_least_recently_used_entries_go_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setenv("NOX_CACHE_SIZE", "3.5 KiB")
    a, b, c, d, huge = (f"nox_cubin_{disk.key_of(each)}" for each in "abcde")
    for age, name in enumerate((a, b, c)):
        disk.write(name, bytes(1000))
        os.utime(cache / name, (age, age))
    (cache / "nox_notes.txt").write_bytes(bytes(9000))
    assert disk.read(a)
    disk.write_all({d: bytes(1000), huge: bytes(5000)})
    assert {path.name for path in cache.iterdir()} == {a, c, d, "nox_notes.txt"}


def test_a_full_cache_stays_within_its_limit_though_few_writes_look_at_every_entry(cache, monkeypatch):
    monkeypatch.setenv("NOX_CACHE_SIZE", "64000")
    scans, trim = [], disk.trim
    monkeypatch.setattr(disk, "trim", lambda: scans.append(trim()))
    for i in range(400):
        disk.write(f"nox_cubin_{disk.key_of(str(i))}", bytes(168))
        assert i % 7 or size_of(cache) <= 64000
    assert size_of(cache) > 60000 and len(scans) <= 400 // 4


def test_the_first_write_removes_debris_and_the_next_lists_nothing(cache, monkeypatch):
    (disk.folder() / f"nox_partial_{'0' * 12}").mkdir()
    disk.write(first := f"nox_cubin_{disk.key_of('first')}", b"1")
    assert os.listdir(cache) == [first]
    monkeypatch.setattr(os, "listdir", pytest.fail)
    disk.write(second := f"nox_cubin_{disk.key_of('second')}", b"2")
    assert disk.read(second) == b"2"


@pytest.mark.parametrize("limit", [0, 2000])
def test_what_loading_writes_obeys_the_limit(cache, limit, tmp_path, monkeypatch):
    for factor in (2, 3):
        nox.compile(scaling(factor), backend="c" if factor == 2 else "triton").save(tmp_path / f"{factor}.nox")
    for path in cache.glob("*.py"):
        path.unlink()
    monkeypatch.setenv("NOX_CACHE_SIZE", str(limit))
    for factor in (2, 3):
        assert factor_of(nox.load(tmp_path / f"{factor}.nox")) == factor and size_of(cache) <= limit


def test_a_limit_that_is_no_size_is_refused(cache, monkeypatch):
    monkeypatch.setenv("NOX_CACHE_SIZE", "lots")
    with pytest.raises(nox.InputError, match=r"NOX_CACHE_SIZE.*500M"):
        nox.compile(scaling(), backend="reference")
