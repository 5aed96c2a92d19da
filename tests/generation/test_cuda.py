"""A generator compiles to Triton: in the interpreter, as cubins, and on a GPU where there is one."""

import pytest
import torch

import nox.generation
from tests.generation.support import assert_same, prompt, tiny


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize(
    "device", [pytest.param(None, marks=pytest.mark.slow, id="triton"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_triton_gives_the_tokens_of_transformers(name, device):
    generator = nox.generation.compile(tiny(name), context=24, batch=2, backend="triton", device=device)
    ids, mask = prompt(6, 2), torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    assert_same(name, generator, ids * mask, attention_mask=mask, max_new_tokens=4)
    said = assert_same(name, generator, prompt(5), max_new_tokens=3, repetition_penalty=1.5)
    assert_same(name, generator, torch.cat([said, prompt(3)], 1), max_new_tokens=2, do_sample=True, top_k=1)
    assert_same(name, generator, prompt(1), max_new_tokens=2, do_sample=True, top_k=0, min_p=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quantize"), [("llama", None), ("llama", "int4"), ("t5", None)])
def test_it_builds_for_ampere_and_hopper(name, quantize):
    generator = nox.generation.compile(tiny(name), context=24, quantize=quantize, arch=["sm_80", "sm_90"])
    for module in generator.modules.values():
        architectures = module.compiled.executable.binaries["cuda"].architectures
        assert sorted(each.name for each in architectures) == ["sm_80", "sm_90"]
        assert module.kernels and all(kernel.cubin.startswith(b"\x7fELF") for kernel in module.kernels)
