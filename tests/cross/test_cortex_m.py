"""Exports run with no operating system and no heap, in 256 KiB of RAM, on emulated Cortex-M boards."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sympy
import torch

import nox
from tests.export.support import STRICT, run
from tests.support import N

EXAMPLE = Path(__file__).parents[2] / "examples/microcontroller"
CC = "arm-none-eabi-gcc"
PROCESSORS = {  # the compiler's flags, and the board
    "m4": ("-mcpu=cortex-m4 -mfloat-abi=hard", "mps2-an386"),
    "m3": ("-mcpu=cortex-m3 -Os", "mps2-an385"),  # no FPU
    "m0": ("-mcpu=cortex-m0 -O0", "mps2-an385"),  # no division and no unaligned loads either
    "m7": ("-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-d16 -O2", "mps2-an500"),
}
MISSING = [tool for tool in (CC, "qemu-system-arm") if not shutil.which(tool)]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {' and '.join(MISSING)}")


def stack_bytes(header):
    return int(re.search(r"_STACK_BYTES (\d+)", header.read_text())[1])


def link_command(folder, flags, main, stack):
    """With the example's start-up code and linker script."""
    return [
        *(CC, *flags.split(), *STRICT.split(), f"-I{EXAMPLE}", f"-I{folder}", main, EXAMPLE / "board.c"),
        *(f"-L{folder}", "-lmodel", "-lm", "--specs=nano.specs", "-nostartfiles", "-o", folder / "firmware.elf"),
        *(f"-Wl,--defsym=stack_bytes={stack},--gc-sections", "-T", EXAMPLE / "board.ld"),
    ]


def emulate(board, firmware):
    options = "-nodefaults -nic none -display none -chardev stdio,id=out -semihosting-config enable=on,chardev=out"
    command = ["qemu-system-arm", "-machine", board, *options.split(), "-kernel", firmware]
    return run(*command, stdin=subprocess.DEVNULL, timeout=120).splitlines()


def test_the_digit_example_reads_what_its_module_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["export.py", str(tmp_path)])
    script = runpy.run_path(str(EXAMPLE / "export.py"), run_name="__main__")
    assert script["right"] > 0.95 * len(script["held_out"])
    printed = run("make", "-s", "-j2", "-C", EXAMPLE, f"OUT={tmp_path}", "run", stdin=subprocess.DEVNULL, timeout=600)
    lines = re.findall(r"a (\d) is read as (\d) \((\d+)%\)", printed)
    assert len(lines) == len(script["shown"])
    for (label, digit, percent), index in zip(lines, script["shown"]):
        expected = script["module"](script["pixels"][index, None])["probabilities"]
        assert (int(label), int(digit)) == (script["labels"][index], expected.argmax())
        assert int(percent) == pytest.approx(100 * float(expected.max()), abs=0.501)
    assert 0 < int(re.search(r"at most (\d+) bytes", printed)[1]) <= stack_bytes(tmp_path / "digits/digits.h")
    assert not re.search("malloc|sbrk", run("arm-none-eabi-nm", tmp_path / "digits.elf"))


@pytest.fixture(scope="module")
def module():
    """Attends to all tokens so far, refines the result in a loop, and multiplies 8-bit integers."""
    torch.manual_seed(0)
    past, table, weight = sympy.Symbol("past"), torch.randn(50, 32), torch.randn(32, 32) / 6
    integers = torch.randint(-128, 128, (40, 19), dtype=torch.int8)
    state = {"cache": nox.Tensor("cache", (2, past, 16))}
    with nox.Graph(domain={N: (1, 24), past: (0, 40)}, state_tensors=state) as graph:
        ids, rounds = nox.Tensor("ids", (N,), "int64"), nox.Tensor("rounds", (), "int32")
        codes = nox.Tensor("codes", (N, 40), "uint8")
        heads = nox.constant(table)[ids].reshape(N, 2, 16).transpose(0, 1)
        nox.set_state("cache", cache := nox.cat([nox.get_state("cache"), heads], 1))
        loop = nox.Loop(max_iter=rounds)
        loop.init_inputs = [nox.scaled_dot_product_attention(heads, cache, cache).transpose(0, 1).reshape(N, 32)]
        with loop, loop.body() as body:
            body.add_output(nox.tanh(body.inputs[0] @ weight))
        graph.add_output(loop.outputs[0], "refined")
        rows, columns = (nox.dequantize_linear(x, 1, dtype="int32") for x in (codes, nox.constant(integers)))
        graph.add_output(rows @ columns, "products")
    module = nox.compile(nox.quantize(graph, "int8"), backend="c", arch="portable")
    kernels = "".join(kernel.source for kernel in module.kernels)
    assert all(each in kernels for each in ("nox_multiply_integers", "nox_multiply_keys", "nox_quantised_panel"))
    return module


def check_firmware(module, folder, processor):
    """Links the library in `folder`, and compares calls of it with the module's."""

    def inputs(count, rounds, last=-1):
        ids = torch.cat([torch.randint(50, (count - 1,)), torch.tensor([last])])
        return ids, torch.tensor(rounds, dtype=torch.int32), torch.randint(256, (count, 40), dtype=torch.uint8)

    def spelled(x):
        numbers, shape = (", ".join(map(str, each)) for each in (x.flatten().tolist(), x.shape or [0]))
        return f"{{(const {str(x.dtype).removeprefix('torch.')}_t[]){{{numbers}}}, {{{shape}}}}}"

    calls = [
        (inputs(24, 3), None),
        (inputs(2, 1, last=50), "index 50 is out of range"),
        (inputs(1, 0), None),
        (inputs(3, 1, last=2**32 + 1), "index 4294967297 is out of range"),
        (inputs(25, 1), "N is 25"),
        (inputs(7, 2), None),
        (inputs(9, 1), "reaches 41"),
        (inputs(2, 5), None),
    ]
    (folder / "calls.inc").write_text("".join(f"call(inputs_{i});\n" for i in range(len(calls))))
    tables = (", ".join(map(spelled, tensors)) for tensors, _ in calls)
    (folder / "inputs.inc").write_text(
        "".join(f"static const model_input inputs_{i}[] = {{{table}}};\n" for i, table in enumerate(tables))
    )
    (flags, board), promised = PROCESSORS[processor], stack_bytes(folder / "model.h")
    run(*link_command(folder, flags, Path(__file__).with_name("cortex_m_driver.c"), promised + 1024))
    *lines, stack_used = emulate(board, folder / "firmware.elf")
    print(f"{processor}: {stack_used} of {promised} bytes of stack")
    assert 0 < int(stack_used) <= promised

    module.reset_state()
    for line, (tensors, error) in zip(lines, calls, strict=True):
        if error:
            assert error in line
            continue
        for digits, expected in zip(line.split(), module(*tensors).values(), strict=True):
            found = torch.frombuffer(bytearray.fromhex(digits), dtype=expected.dtype)
            torch.testing.assert_close(found, expected.flatten())


@pytest.mark.parametrize("processor", ["m4", "m3", "m0"])
def test_a_library_from_make_does_what_its_module_does(module, tmp_path, processor):
    flags = PROCESSORS[processor][0]
    run("make", "-s", "-j2", "-C", module.export_c(tmp_path), f"CC={CC}", f"CFLAGS={flags} {STRICT}")
    check_firmware(module, tmp_path, processor)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_library_from_cmake_does_what_its_module_does(module, tmp_path):
    folder, build, toolchain = module.export_c(tmp_path), tmp_path / "build", tmp_path / "cortex-m7.cmake"
    toolchain.write_text(
        f"set(CMAKE_SYSTEM_NAME Generic)\nset(CMAKE_C_COMPILER {CC})\n"
        f'set(CMAKE_C_FLAGS_INIT "{PROCESSORS["m7"][0]} {STRICT}")\n'
        "set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)\n"
    )
    run("cmake", "-S", folder, "-B", build, f"-DCMAKE_TOOLCHAIN_FILE={toolchain}")
    run("cmake", "--build", build, "-j2")
    shutil.copy(build / "libmodel.a", folder)
    check_firmware(module, folder, "m7")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("volatile char x[193 << 10]; int main(void) { return x[0]; }", "region `ram' overflowed"),
        ("#include <stdlib.h>\nint main(void) { void *volatile x = malloc(1); return !x; }", "there is no heap"),
    ],
    ids=["memory", "heap"],
)
def test_the_linker_script_refuses_more_memory_or_a_heap(tmp_path, source, cause):
    (tmp_path / "weights.bin").touch()
    (tmp_path / "main.c").write_text(source)
    run("arm-none-eabi-ar", "rc", tmp_path / "libmodel.a")
    command = link_command(tmp_path, f"{PROCESSORS['m4'][0]} --specs=nosys.specs", tmp_path / "main.c", 64 << 10)
    command.append("-Wl,--defsym=end=bss_end")  # where the C library's heap would start
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode and cause in done.stderr
