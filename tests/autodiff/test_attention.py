"""The gradient of attention, which stores no scores."""

import pytest
import torch

import nox
from bench import cubins
from tests.autodiff.attention_cases import CASES, Case, attend, eager, llama, qkv
from tests.support import M, N, assert_results, sample, trace


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_autograd(name, backend):
    module = CASES[name].check(backend=backend, debug=backend == "c" and "odd" in name)
    assert backend == "reference" or "attention_gradient" in module.source


def test_the_weights_have_a_gradient_of_their_own():
    def function(F, q, k, v):
        weights = (q @ k.transpose(-1, -2)).softmax(-1)
        return (nox if F is nox else torch.autograd).grad((weights @ v).sin().sum(), [weights, q])

    inputs = [torch.randn(2, 5, 4, requires_grad=True) for _ in range(3)]
    module = nox.compile(trace(lambda *x: function(nox, *x), *[(2, 5, 4)] * 3), backend="reference")
    assert_results(module(*(x.detach() for x in inputs)), function(torch, *inputs))


def test_a_second_order_is_refused_by_name_and_works_in_float64():
    def function(F, q, k, v):
        grad = nox.grad if F is nox else lambda y, x: torch.autograd.grad(y, x, create_graph=True)
        return grad(grad(eager(q, k, v, lambda s: s).sin().sum(), [q])[0].square().sum(), [k])

    with pytest.raises(nox.UnsupportedError, match=r"gradient of attention has no gradient.*float64"):
        trace(lambda *x: function(nox, *x), *[(2, 5, 4)] * 3)
    inputs = [torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    module = nox.compile(trace(lambda *x: function(nox, *x), *[((2, 5, 4), "float64")] * 3), backend="reference")
    assert_results(module(*(x.detach() for x in inputs)), function(torch, *inputs))


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
def test_a_float32_graph_runs_in_bfloat16(backend):
    case = Case(llama, [(1, M, 6, 32), *[(1, M, 2, 32)] * 2], [(70, 1)], tolerance=5e-2)
    module = case.check(backend=backend, dtype="bfloat16")
    sources = [kernel.source for kernel in module.kernels if "attention" in kernel.name]
    assert backend == "reference" or (len(sources) > 1 and all("bfloat16" in each.lower() for each in sources))


def test_no_result_depends_on_the_threads():
    """Three groups of heads leave one that two threads share, and for four threads there is too little of each."""
    case = Case(llama, [(N, M, 3, 32), *[(N, M, 1, 32)] * 2], [(300, 1), (300, 3)])
    modules = [nox.compile(case.graph(), threads=threads) for threads in (1, 2, 4)]
    for batch in 1, 3:
        inputs = [*(sample(spec, {M: 300, N: batch}) for spec in case.specs), torch.randn(batch, 300, 96)]
        first, *others = (module(*inputs) for module in modules)
        for other in others:
            assert_results(other, list(first.values()), 0, 0)


def layer(x, projection, out, p=0.0):
    q, k, v = ((x @ each).unflatten(-1, (4, 16)).transpose(1, 2) for each in projection.unbind())
    y = attend(nox, q, k, v, dropout_p=p, is_causal=True).transpose(1, 2).flatten(2) @ out
    return nox.grad(y.square().sum(), [x, out])


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_a_layer_stores_no_scores_no_mask_and_no_copies(p):
    graph = trace(lambda *x: layer(*x, p), (N, M, 64), (3, 64, 64), (64, 64), domain={N: (1, 4), M: (1, 2048)})
    tensor_bytes = 4 * 2048 * 64 * 4
    assert nox.plan(graph).arena_bytes["cpu"] < 8.5 * tensor_bytes  # q, k, v, the result and their gradients


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
@pytest.mark.parametrize("form", ["factory", "eager"])
def test_both_passes_drop_the_same_weights_and_each_call_others(form, backend):
    """With the identity among its values, attention shows which weights it kept."""

    def function(q, k, v, grad):
        v = nox.cat([v, nox.eye(40).expand(2, 1, 40, 40)], -1)
        if form == "factory":
            y = attend(nox, q, k, v, dropout_p=0.25, is_causal=True, enable_gqa=True)
        else:
            y = (q @ k.transpose(-1, -2) * 0.25).softmax(-1).dropout(0.25) @ v
        return y, *nox.grad(y, [q, k, v], grad)

    specs = [(2, 3, M, 16), *qkv([2, 1], 16, 8, keys=40)[1:], (2, 3, M, 48)]
    module, masks = nox.compile(trace(function, *specs, domain={M: (1, 70)}), backend=backend), []
    assert backend == "reference" or "attention_gradient" in module.source
    for queries in 70, 70, 1:
        q, k, v, grad = (sample(spec, {M: queries}) for spec in specs)
        found = module(q, k, v, grad)
        masks.append(kept := found["y0"][..., 8:] != 0)
        leaves = [x.requires_grad_() for x in (q, k, torch.cat([v, torch.eye(40).expand(2, 1, 40, 40)], -1))]
        is_seen = torch.ones(queries, 40, dtype=torch.bool).tril(0 if form == "factory" else 40)
        y = ((q @ k.mT * 0.25).masked_fill(~is_seen, -torch.inf).softmax(-1) * kept / 0.75) @ leaves[2]
        assert_results(found, [y.detach(), *torch.autograd.grad(y, leaves, grad)], 2e-5, 2e-5)
        assert queries == 1 or abs(kept[..., is_seen].float().mean() - 0.75) < 0.02
    assert abs((masks[0] == masks[1])[..., 40:, :].float().mean() - 0.625) < 0.03


def test_the_gradient_of_shared_16_bit_values_is_rounded_only_after_its_sum():
    def function(F, q, k, v):
        result = (q @ k.transpose(-1, -2)).softmax(-1) @ v.to(torch.float32).expand([2, -1, -1])
        return (nox if F is nox else torch.autograd).grad((result[0] * 257 - result[1] * 256).sum(), [v])

    inputs = [torch.zeros(2, 4, 8), torch.zeros(2, 4, 8), torch.ones(1, 4, 8, dtype=torch.bfloat16)]
    graph = trace(lambda *x: function(nox, *x), (2, 4, 8), (2, 4, 8), ((1, 4, 8), "bfloat16"))
    (found,) = nox.compile(graph, backend="reference")(*inputs).values()
    assert torch.equal(found, function(torch, *(x.requires_grad_() for x in inputs))[0])


def training_graph(dtype, head_dim, longest, members):
    """Causal with grouped heads, or else with a padding mask and dropout."""

    def function(q, k, v, mask, grad):
        options = {"is_causal": True} if members > 1 else {"attn_mask": mask[:, None, None], "dropout_p": 0.1}
        y = attend(nox, *(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, **options).transpose(1, 2)
        return y, *nox.grad(y, [q, k, v], grad)

    q, k = (((N, M, 4 * heads, head_dim), dtype) for heads in (members, 1))
    return trace(function, q, k, k, ((N, M), dtype), q, domain={N: (1, 32), M: (1, longest)})


@pytest.mark.slow
@pytest.mark.parametrize("form", [("bfloat16", 64, 512, 1), ("float32", 64, 8192, 3)])
def test_the_kernels_build_without_spills_or_races(form):
    checked = cubins.check([cubins.program_of(training_graph(*form))])
    assert sum("attention_gradient" in each.printed.name for each in checked) == 6
    assert [each.problems for each in checked if each.problems] == []
