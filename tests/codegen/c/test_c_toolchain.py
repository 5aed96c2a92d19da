import multiprocessing
import shutil
import subprocess
import sys

import pytest
import torch

import nox
from nox.codegen.c import body, toolchain
from nox.runtime.cache import load_library
from nox.runtime.cpu import native
from tests.support import N, trace


def doubling():
    return trace(lambda x: x * 2, (N,), domain={N: (1, 1 << 20)})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NOX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_compilation_builds_nothing_and_no_shape_ever_does(cache):
    assert nox.compile(doubling()).stats.compilations == 1
    module = nox.compile(doubling())
    for n in (1, 16, 999):
        assert module(torch.ones(n))["y0"].sum() == 2 * n
    assert module.stats.compilations == 0
    assert cache.stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_used_gives_a_warning_and_a_working_module(cache):
    cache.write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="NOX_CACHE_DIR"):
        assert nox.compile(doubling())(torch.ones(1))["y0"].item() == 2


def test_without_a_compiler_auto_warns_and_c_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="install gcc or clang"):
        assert nox.compile(doubling())(torch.ones(1))["y0"].item() == 2
    with pytest.raises(nox.CompileError, match="install gcc or clang"):
        nox.compile(doubling(), backend="c")


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("cc -Ofast", "fast math"),
        ("cc -ffinite-math-only", "fast math"),
        ("true", "no C compiler"),
        ("cc '", "command"),
    ],
)
def test_a_compiler_that_cannot_build_right_kernels_is_refused(command, problem, monkeypatch):
    monkeypatch.setenv("CC", command)
    with pytest.raises(nox.CompileError, match=f"{problem}.*(CC|correct)"):
        nox.compile(doubling())


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize(
    "flag",
    [
        "-funsafe-math-optimizations",
        "-freciprocal-math",
        "-fno-signed-zeros",
        "-fno-honor-nans",
        "-fno-honor-infinities",
    ],
)
def test_the_fast_math_for_which_clang_has_no_macro_is_refused(flag, monkeypatch):
    monkeypatch.setenv("CC", f"clang {flag}")
    with pytest.raises(nox.CompileError, match="fast math"):
        nox.compile(doubling())


@pytest.mark.skipif(native.machine() != "x86_64", reason="names x86 extensions")
@pytest.mark.parametrize("command", ["cc -march=native", "cc -march=skylake-avx512", "cc -mavx512vl -mbmi -mlzcnt"])
@pytest.mark.parametrize(("arch", "lacks"), [("portable", "SSE3"), ("x86-64-v2", "AVX"), ("x86-64-v3", "AVX512F")])
def test_flags_in_cc_add_no_instructions_to_the_architecture(command, arch, lacks, monkeypatch):
    monkeypatch.setenv("CC", command)
    source = f"#if defined __{lacks}__ || defined __BMI__ || defined __LZCNT__\n#error too new\n#endif\nint fine;"
    assert toolchain.build_library([], source, toolchain.architectures([arch])[0])[0]


@pytest.mark.skipif(native.machine() != "x86_64", reason="names x86 extensions")
def test_a_compiler_that_insists_on_newer_instructions_is_refused(tmp_path, monkeypatch):
    (script := tmp_path / "wrapper").write_text('#!/bin/sh\nexec cc "$@" -mavx2\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    with pytest.raises(nox.CompileError, match=r"insists on .*avx2"):
        nox.compile(doubling(), arch="portable")


def test_a_library_that_needs_what_the_system_lacks_does_not_blame_the_cache():
    source = "void absent(void); void run(void) { absent(); }"
    image, _ = toolchain.build_sources("", [], source, [], ["-fPIC"])
    with pytest.raises(nox.CompileError, match=r"lacks .*absent.*rebuild=True"):
        load_library(image)


@pytest.mark.skipif("avx2" not in native.cpu_features(), reason="needs AVX2")
def test_a_module_for_several_architectures_runs_on_the_best_that_the_cpu_has(monkeypatch):
    w, x = torch.randn(20, 150), torch.randn(9, 20)
    module = nox.compile(trace(lambda x: x @ w, (9, 20)), arch=["x86-64-v3", "x86-64-v4"])
    older = frozenset(feature for feature in native.cpu_features() if "avx512" not in feature)
    monkeypatch.setattr(native, "cpu_features", lambda: older)
    for each in (module, module.clone()):
        torch.testing.assert_close(each(x)["y0"], x @ w)


def test_code_for_instructions_that_the_cpu_lacks_is_refused_when_called(monkeypatch):
    module = nox.compile(doubling(), arch="native")
    monkeypatch.setattr(native, "cpu_features", frozenset)
    with pytest.raises(nox.DeviceError, match="lacks"):
        module.clone()
    with pytest.raises(nox.UnsupportedError, match="x86-64-v3"):
        nox.compile(doubling(), arch="pentium")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_instead_of_waiting_for_threads_that_it_lacks():
    module, x = nox.compile(doubling(), threads=2), torch.ones(1 << 20)
    module(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(module(x.flip(0))["y0"].min())))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 2


def test_debug_catches_an_access_outside_its_buffer(monkeypatch):
    assert nox.compile(doubling(), debug=True)(torch.ones(5))["y0"].tolist() == [2] * 5
    element = body.CBody.element
    monkeypatch.setattr(body.CBody, "element", lambda self, slot, offset: element(self, slot, offset + 1))
    with pytest.raises(nox.CompileError, match="element 5 of a buffer"):
        nox.compile(doubling(), debug=True)(torch.ones(5))


def test_debug_poisons_dead_buffers_and_keeps_the_result():
    w, x = torch.randn(8, 8), torch.randn(4, 8)
    module = nox.compile(trace(lambda x: (x @ w).relu() @ w, (4, 8)), debug=True)
    torch.testing.assert_close(module(x)["y0"], (x @ w).relu() @ w)
    (hidden,) = module.plan.buffers
    assert module.instance.arenas["cpu"][hidden.offset :][: hidden.max_bytes].view(torch.float32).isnan().all()


def test_importing_nox_loads_none_of_the_compiler():
    code = "import sys, nox; assert not {'torch', 'sympy', 'onnx', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("arch", ["native", "portable"])
def test_no_kernel_may_use_mmx_whose_state_would_turn_a_later_fmod_into_nan(arch):
    source = "#ifdef __MMX__\n#error MMX is on\n#endif\nint fine;"
    assert toolchain.build_library([], source, toolchain.architectures([arch])[0])[0]
