"""What the built kernels do on a GPU, read from their PTX and from the assembler's report."""

from dataclasses import replace

import pytest
import torch

import nox
from bench import cubins
from nox.codegen.triton import frame, printer
from nox.codegen.triton.build import build_cubins
from nox.codegen.triton.spec import GPU_SPECS, Settings
from nox.runtime.program import Launch
from nox.symbolic.domain import Domain
from tests.codegen.triton.cases import CASES, attend
from tests.support import M, N, trace

WIDTH = 64


def conv_net(x):
    x = nox.relu(nox.conv2d(x, torch.randn(16, 3, 3, 3), torch.randn(16), padding=1))
    x = nox.max_pool2d(x, 3, 2, 1)
    x = nox.relu(nox.conv2d(x, torch.randn(16, 16, 3, 3), torch.randn(16), padding=1) + x)
    return x.mean((2, 3))


def linear(x, width):
    return nox.linear(x, torch.randn(width, x.shape[-1]), torch.randn(width))


def norm(x):
    return nox.layer_norm(x, WIDTH, torch.randn(WIDTH), torch.randn(WIDTH))


def mix(x, **options):
    q, k, v = (linear(x, WIDTH).unflatten(2, (2, 32)).transpose(1, 2) for _ in "qkv")
    return linear(attend(q, k, v, **options).transpose(1, 2).flatten(2), WIDTH)


def feed_forward(x):
    return linear(nox.gelu(linear(x, 4 * WIDTH)), WIDTH)


def encoder(x, mask, layers=1):
    for _ in range(layers):
        x = norm(x + mix(x, attn_mask=mask[:, None, None, :]))
        x = norm(x + feed_forward(x))
    return x


def decoder(x, layers=1):
    for _ in range(layers):
        x = x + mix(norm(x), is_causal=True)
        x = x + feed_forward(norm(x))
    return x


def model(name, **options):
    tokens, domain = (N, M, WIDTH), {N: (1, 8), M: (1, 128)}
    if name == "conv":
        return trace(conv_net, (N, 3, M, M), domain={N: (1, 8), M: (8, 64)})
    if name == "encoder":
        return trace(lambda *inputs: encoder(*inputs, **options), tokens, (N, M), domain=domain)
    return trace(lambda x: decoder(x, **options), tokens, domain=domain)


def problems(checked):
    return {(each.printed.name, each.gpu.name): each.problems for each in checked if each.problems}


@pytest.mark.parametrize("dtype", cubins.DTYPES)
@pytest.mark.slow
def test_models_build_without_spills_with_wide_accesses_and_tensor_cores(dtype):
    checked = cubins.check([cubins.program_of(model(name), dtype) for name in ("conv", "encoder", "decoder")])
    assert problems(checked) == {}
    assert {each.launch.kernel.template.op.label for each in checked if each.launch.kernel.template} == {
        "matmul",
        "attention",
    }
    narrow = (x for x in checked if not (cubins.WIDE_LOAD.search(x.built.ptx) or cubins.WIDE_STORE.search(x.built.ptx)))
    assert {each.launch.label for each in narrow} == {"set_dims"}


@pytest.mark.parametrize("name", ["encoder", "decoder"])
@pytest.mark.parametrize("dtype", cubins.DTYPES)
def test_a_transformer_layer_is_at_most_8_launches(name, dtype):
    two, three = (cubins.traffic(cubins.program_of(model(name, layers=n), dtype), {"N": 2, "M": 9})[0] for n in (2, 3))
    assert 0 < three - two <= 8


@pytest.mark.slow
def test_ragged_streams_get_wide_accesses():
    names = ["map", "map of bytes", "pad", "concat", "transpose", "gather of rows", "softmax", "looped layer norm"]
    names += ["looped softmax", "down columns", "pool", "depthwise", "scan"]
    checked = cubins.check([cubins.program_of(CASES[name].graph()) for name in names], ["sm_90"])
    assert problems(checked) == {}
    for each in checked:
        assert cubins.WIDE_LOAD.search(each.built.ptx) and cubins.WIDE_STORE.search(each.built.ptx), each.printed.source


@pytest.mark.slow
def test_trees_build_without_spills():
    checked = cubins.check([cubins.program_of(CASES[name].graph()) for name in ("a forest", "boosted trees")])
    assert checked and problems(checked) == {}


@pytest.mark.slow
def test_kernels_by_segment_build_without_spills():
    graphs = [case.graph() for name, case in CASES.items() if "segment" in name]
    for heads in [((N, 4, 32), "float16"), (N, 4, 128)]:
        graphs.append(trace(nox.segment_attention, *[heads] * 3, ((M + 1,), "int32"), domain={N: (0, 999), M: (0, 99)}))
    checked = cubins.check([cubins.program_of(graph) for graph in graphs])
    assert problems(checked) == {}
    assert all(cubins.WIDE_LOAD.search(each.built.ptx) for each in checked if each.launch.label.startswith("segment_a"))
    assert {each.gpu.name for each in checked if "segment" in each.launch.label} == {"sm_80", "sm_90"}


def test_the_check_sees_narrow_accesses(monkeypatch):
    monkeypatch.setattr("nox.codegen.triton.schedule.group_of", lambda kernel: 1)
    checked = cubins.check([cubins.program_of(CASES["map"].graph())], ["sm_90"])
    assert list(problems(checked).values()) == [["has no 16-byte load", "has no 16-byte store"]]


def launches_of(graph):
    program = cubins.program_of(graph)
    return [(step, Settings(program.function.domain)) for step in program.steps if isinstance(step, Launch)]


@pytest.mark.slow
def test_kernels_build_with_wide_indices_and_debug_checks(monkeypatch):
    monkeypatch.setattr(frame, "NARROW_LIMIT", 0)
    names = ["flip", "gather at a reduction", "scatter add", "scatter max of floats", "pool", "looped softmax"]
    names += ["matmul in bands", "causal attention", "scan", "sort", "suppress"]
    launches = [each for name in names for each in launches_of(CASES[name].graph())]
    kernels = [printer.print_kernel(launch, "kernel", replace(settings, debug=True)) for launch, settings in launches]
    built = build_cubins([(kernel, GPU_SPECS["sm_80"]) for kernel in kernels])
    assert all("exch.b64" in each.ptx for each in built)


@pytest.mark.parametrize(
    ("domain", "kind"),
    [
        (Domain({N: (1, 2**15), M: (1, 2**15)}), "i32"),
        (Domain({N: (1, 2**16), M: (1, 2**15)}), "i64"),
        (Domain({N: (1, 2**20), M: (1, 2**20)}, [N * M <= 2**24]), "i32"),
    ],
)
def test_indices_have_64_bits_only_where_the_domain_needs_them(domain, kind):
    ((launch, settings),) = launches_of(trace(lambda x, b: x + b, (N, M), (M,), domain=domain))
    kernel = printer.print_kernel(launch, "kernel", settings)
    assert {each.type for each in kernel.parameters if each.argument.role == "dim"} == {kind}
    assert ("int64" in kernel.source) == (kind == "i64")


@pytest.mark.parametrize(
    ("gpus", "tf32", "precision"),
    [(["sm_90"], False, "tf32x3"), (["sm_90", "sm_86"], False, "ieee"), (["sm_86"], True, "tf32")],
)
def test_float32_loses_accuracy_only_when_asked(gpus, tf32, precision):
    for name in ("matmul", "attention"):
        ((launch, settings),) = launches_of(CASES[name].graph())
        settings = replace(settings, gpus=tuple(GPU_SPECS[gpu] for gpu in gpus), tf32=tf32)
        source = printer.print_kernel(launch, "kernel", settings).source
        assert source.count("nm.dot") == source.count(f'input_precision="{precision}"') > 0
