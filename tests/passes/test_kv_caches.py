"""States and carries that are only appended to lie in one buffer, and behave as if they were copied."""

import pickle

import pytest
import sympy
import torch

import nox
from nox import symbolic as S
from nox.codegen.target import Options
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.graph.freeze import freeze
from nox.ir.kernel import extent
from nox.runtime import program as P
from tests.graph.flow import cond, repeat

DOMAIN = {"batch": (1, 3), "past": (0, 8), "new": (1, 4)}


def stateful(step, domain=DOMAIN):
    """`step` takes the cache [batch, 2, past, 3] and new rows, and gives the next cache and any outputs."""
    cache = nox.Tensor("cache", ("batch", 2, "past", 3))
    with nox.Graph(domain=domain, state_tensors={"cache": cache}) as graph:
        following, *outputs = step(graph.get_state("cache"), nox.Tensor("x", ("batch", 2, "new", 3)))
        graph.set_state("cache", following)
        for i, output in enumerate(outputs):
            graph.add_output(output, f"y{i}")
    return graph


def append(cache, x):
    return nox.cat([cache, x], 2)


def plain(cache, x):
    return (longer := append(cache, x)), longer.sum(2)


def rows(batch=2, new=1):
    return torch.randn(batch, 2, new, 3)


def program_of(graph, gear=None):
    return run_passes(Job.of(freeze(graph), Options("c"), [gear] if gear else None))[-1]


def stored_elements(steps):
    """What the launches store, each counted once, as a formula."""
    launches = [step for step in P.walk(steps) if isinstance(step, P.Launch)]
    return S.total(
        S.substitute(S.product(map(extent, each.kernel.axes_of(store.offset))), dict(zip(each.kernel.dims, each.dims)))
        for each in launches
        for store in each.kernel.stores
    )


def copies_the_cache(steps):
    return any(sym.name == "past" or sym.name.startswith("length") for sym in S.symbols(stored_elements(steps)))


def assert_like_reference(graph, calls, **options):
    module, reference = nox.compile(graph, **options), nox.compile(graph, backend="reference")
    for inputs in calls:
        found = {name: tensor.cpu() for name, tensor in module(*inputs).items()}
        torch.testing.assert_close(found, dict(reference(*inputs)))
        torch.testing.assert_close(dict(module.state), dict(reference.state), check_device=False)
    return module


def looped(cache, x, iterations=2):
    return repeat(iterations, [cache], lambda loop, c: append(c, c.sum(2, True) + x[:, :, :1]), (0, 2, 32))[0]


def branched(cache, x):
    return cond(x.sum() > 0, lambda: append(cache, x), lambda: cache)[0]


def nested(cache, x):
    return repeat(2, [cache], lambda loop, c: branched(looped(c, x, 1), x[:, :, :1]), (0, 2, 32))[0]


def merged_heads(cache, x):
    flat = nox.cat([cache.flatten(0, 1), x.flatten(0, 1)], 1)
    return flat.reshape(x.shape[0], 2, flat.shape[1], 3), flat.sum(1)


IN_PLACE = {
    "plain": plain,
    "twice": lambda c, x: plain(append(c, x), -x[:, :, :1]),
    "old value read later": lambda c, x: (n := append(c, x), (c * n.sum()).sum(2)),
    "made from the old value": lambda c, x: (append(c, x + c.sum(2, True)),),
    "heads merged": merged_heads,
    "transposed": lambda c, x: (nox.cat([c.transpose(2, 3), x.transpose(2, 3)], 3).transpose(2, 3),),
    "in one branch": lambda c, x: (branched(c, x),),
    "in both branches": lambda c, x: cond(x.sum() > 0, lambda: append(c, x), lambda: append(c, x[:, :, :1] * 2)),
    "in a loop": lambda c, x: (n := looped(append(c, x), x), n.sum(2), c.sum(2)),
    "in nested loops": lambda c, x: (nested(c, x),),
}
COPYING = {
    "old value returned": lambda c, x: (n := append(c, x), c, n),
    "another append before": lambda c, x: (lambda other: (append(c, x), other * 2))(append(c, -x)),
    "another append after": lambda c, x: (n := append(c, x), append(c, n.sum(2, True)), n),
    "a longer one is dropped": lambda c, x: (n := append(c, x), append(n, -x)),
    "chosen between two appends": lambda c, x: (
        lambda n: (*cond(x.sum() > 0, lambda: n, lambda: append(c, -x)), n + 1)
    )(append(c, x)),
    "appended as a capture": lambda c, x: (
        n := append(c, x),
        *repeat(2, [x.sum()], lambda loop, total: append(c, x * total).sum() + n.sum()),
    ),
    "two carries from one start": lambda c, x: repeat(2, [c, c], lambda _, a, b: (append(a, x), append(b, -x))),
    "swapped carries": lambda c, x: repeat(2, [c, c + 1], lambda _, a, b: (append(b, x), append(a, -x))),
    "sliding window": lambda c, x: (append(c, x)[:, :, -3:], c),
    "rolled back": lambda c, x: (append(c[:, :, :2], x), c),
    "prepended": lambda c, x: (append(x, c),),
    "reset, and then read": lambda c, x: (n := cond(x.sum() > 0, lambda: append(c, x), lambda: x)[0], n.sum(2)),
}
REPLACED_IN_ONE_BRANCH = {
    "reset": lambda c, x: cond(x.sum() > 0, lambda: append(c, x), lambda: x),
    "rolled back": lambda c, x: (*cond(x.sum() < 0, lambda: append(c[:, :, :1], x), lambda: append(c, x)), c.sum(2)),
    "after an append": lambda c, x: (lambda n: cond(x.sum() > 0, lambda: looped(n, x), lambda: -n))(append(c, x)),
    "taken back": lambda c, x: (lambda n: cond(x.sum() > 0, lambda: n, lambda: c))(append(c, x)),
}
CASES = IN_PLACE | COPYING | {f"{name} in one branch": step for name, step in REPLACED_IN_ONE_BRANCH.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("options", [{"backend": "c", "debug": True}, {"backend": "triton"}], ids=["c", "triton"])
def test_a_cache_behaves_as_if_it_were_copied(name, options):
    calls = [[rows(new=2).abs()], [-rows().abs()], [rows().abs()]]
    assert_like_reference(stateful(CASES[name], DOMAIN | {"past": (0, 16)}), calls, **options)


@pytest.mark.parametrize("name", IN_PLACE)
def test_what_a_call_stores_does_not_grow_with_the_cache(name):
    assert not copies_the_cache(program_of(stateful(IN_PLACE[name])).steps)


@pytest.mark.parametrize("name", REPLACED_IN_ONE_BRANCH)
def test_a_cache_that_one_branch_replaces_is_appended_to_in_the_other(name):
    graph = stateful(REPLACED_IN_ONE_BRANCH[name], DOMAIN | {"past": (0, 16)})
    *_, branch, commit = (step for step in program_of(graph).steps if isinstance(step, P.Branch | P.Commit))
    appending = [not block for block in P.blocks(commit.steps[0])].index(True)
    assert not copies_the_cache(P.blocks(branch)[appending])
    arena = torch.empty(nox.plan(graph).arena_bytes["cpu"], dtype=torch.uint8)
    module, reference = nox.compile(graph, arena=arena), nox.compile(graph, backend="reference")
    for x in (rows(new=3).abs(), -rows(new=2).abs(), rows().abs()):
        module(x), reference(x), arena.fill_(255)
        torch.testing.assert_close(module.state["cache"], reference.state["cache"])


def test_a_sliding_window_is_copied():
    assert copies_the_cache(program_of(stateful(COPYING["sliding window"])).steps)


def test_a_growing_carry_is_copied_only_when_the_loop_starts(target):
    with nox.Graph(domain=DOMAIN) as graph:
        start, x = nox.Tensor("start", ("batch", 2, "past", 3)), nox.Tensor("x", ("batch", 2, "new", 3))
        graph.add_output(repeat(3, [start], lambda loop, c: append(c, x + c.sum(2, True)))[0], "y")
    (loop,) = (step for step in program_of(graph).steps if isinstance(step, P.Repeat))
    assert len(loop.body) > 1 and not copies_the_cache(loop.body)
    assert_like_reference(graph, [[rows(new=0), rows()], [rows(3, 8), rows(3, 4)]], **target)


def attending():
    """Four heads of queries share two of keys and values."""
    weights = torch.randn(2, 16, 16) / 4
    caches = {name: nox.Tensor(name, ("batch", 2, "past", 8)) for name in "kv"}
    with nox.Graph(domain=DOMAIN, state_tensors=caches) as graph:
        x, q = nox.Tensor("x", ("batch", "new", 16)), nox.Tensor("q", ("batch", 4, "new", 8))
        for name, weight in zip("kv", weights):
            graph.set_state(name, append(graph.get_state(name), (x @ weight).unflatten(2, (2, 8)).transpose(1, 2)))
        k, v = (graph.get_state(name).unsqueeze(2).expand(-1, 2, 2, -1, 8).flatten(1, 2) for name in "kv")
        graph.add_output((q @ k.transpose(2, 3)).softmax(-1) @ v, "y")
    return graph


def test_attention_reads_a_grouped_cache_where_the_projection_wrote_it(target):
    graph = attending()
    launches = [step for step in program_of(graph).steps if isinstance(step, P.Launch)]
    assert [each.label for each in launches] == ["matmul_append", "matmul_append", "attention"]
    assert {buffer.kind for each in launches for buffer in each.buffers} == {"input", "weight", "state", "output"}
    assert_like_reference(graph, [[torch.randn(2, n, 16), torch.randn(2, 4, n, 8)] for n in (3, 1, 1)], **target)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"arch": "sm_90"}, {"arch": "sm_90", "dtype": "bfloat16"}])
def test_no_other_buffer_grows_with_the_cache(options):
    assert [buffer.name for buffer in nox.plan(attending(), **options).buffers if "past" in buffer.dims] == ["k", "v"]


def test_the_prompt_may_be_the_first_iteration(target):
    with nox.Graph(domain={"new": (1, 4)}) as graph:
        loop = nox.Loop(3)
        loop.init_inputs = [nox.Tensor("x", (2, "new", 8)), nox.zeros(2, 0, 8), nox.zeros(2, 0, 8)]
        for carry in range(3):
            loop.grow(carry, 1, 8)
        with loop, loop.body() as body:
            x, keys, values = body.inputs
            keys, values = nox.cat([keys, x], 1), nox.cat([values, x * 2], 1)
            for following in (nox.scaled_dot_product_attention(x, keys, values)[:, -1:], keys, values):
                body.add_output(following)
        graph.add_output(loop.output, "y")
    (loop,) = (step for step in program_of(graph).steps if isinstance(step, P.Repeat))
    (attention,) = (step for step in loop.body if isinstance(step, P.Launch) and step.kernel.template)
    appended = {buffer for step in loop.body if "append" in getattr(step, "label", "") for buffer in P.writes(step)}
    assert len(appended) == 2 and appended < set(P.reads(attention))
    assert len(S.symbols(stored_elements(loop.body))) == 1  # the number of new rows, and not the caches' length
    assert_like_reference(graph, [[torch.randn(2, n, 8)] for n in (1, 4)], **target)


def test_a_mask_may_span_the_cache_and_the_new_rows(target):
    def step(cache, x):
        mask = nox.Tensor("mask", (sympy.Symbol("past") + sympy.Symbol("new"), 1))
        return (longer := append(cache, x)), (longer * mask).sum(2)

    module, parts = nox.compile(stateful(step), **target), [rows(new=2), rows()]
    module(parts[0], torch.ones(2, 1))
    torch.testing.assert_close(module(parts[1], torch.ones(3, 1))["y0"].cpu(), torch.cat(parts, 2).sum(2))
    with pytest.raises(nox.ShapeError, match="mask"):
        module(rows(), torch.ones(3, 1))


def test_the_arena_holds_the_cache_once():
    assert nox.plan(stateful(plain, DOMAIN | {"past": (0, 1024)})).arena_bytes["cpu"] == 3 * 2 * 1024 * 3 * 4


@pytest.mark.parametrize("step", [plain, lambda c, x: (looped(c, x, 4),)], ids=["straight", "looped"])
def test_a_full_cache_is_an_error_that_changes_nothing(step, target):
    module = nox.compile(stateful(step), debug=target["backend"] == "c", **target)
    module.state["cache"] = before = rows(3, 6)
    with pytest.raises(nox.DomainError, match=r"the state 'cache' reaches \d+ on axis 2.*past only from 0 to 8"):
        module(rows(3, 3))
    assert torch.equal(module.state["cache"].cpu(), before)


def test_a_carry_never_passes_its_bound_in_memory():
    with nox.Graph(domain={"new": (1, 4)}) as graph:
        x = nox.Tensor("x", (2, 2, "new", 3))
        graph.add_output(repeat(3, [x], lambda loop, c: append(c, x + c.sum()), (0, 2, 8))[0], "y")
    module = nox.compile(graph, debug=True)
    assert module(rows(new=2))["y"].shape[2] == 8
    with pytest.raises(nox.DomainError, match="axis 2 of a carry reaches 9, past its bound of 8"):
        module(rows(new=3))


@pytest.mark.parametrize("step", [plain, COPYING["prepended"]], ids=["appended", "prepended"])
def test_a_state_has_room_for_the_last_call_that_a_constraint_allows(step, target):
    past, new = sympy.symbols("past new")
    graph = stateful(step, nox.Domain(DOMAIN, [past + new <= 8]))
    module = assert_like_reference(graph, [[rows(3, 4)]] * 2, debug=target["backend"] == "c", **target)
    with pytest.raises(nox.DomainError, match="breaks the domain's constraint"):
        module(rows(3))


def test_rows_that_a_failed_call_appended_are_never_seen(target):
    def step(cache, x):
        return (longer := append(cache, x)), longer.sum(2), x.index_select(3, nox.Tensor("i", (1,), "int64"))

    module, good, bad = nox.compile(stateful(step), **target), torch.tensor([0]), torch.tensor([7])
    module.reset_state(past=2)
    with pytest.raises(nox.InputError, match="7"):
        module(rows(1, 4), bad)
    assert not module.state["cache"].any()
    x = rows(3)
    torch.testing.assert_close(module(x, good)["y0"].cpu(), x.sum(2))  # the zeros now reach over those rows
    before = module.state["cache"]
    with pytest.raises(nox.InputError, match="7"):
        module(rows(3, 2), bad)
    assert torch.equal(module.state["cache"], before)
    module.reset_state(past=5)
    assert module.state["cache"].shape[2] == 5 and not module.state["cache"].any()
    torch.testing.assert_close(module(x, good)["y0"].cpu(), x.sum(2))


def test_a_cropped_cache_fails_before_anything_is_overwritten(target):
    def step(cache, x):
        return (append(cache[: nox.Tensor("n", (), "int64")], x[: nox.Tensor("m", (), "int64")]),)

    module = nox.compile(stateful(step), **target)
    module(x := rows(3, 2), 3, 3)
    with pytest.raises(nox.ShapeError):
        module(rows(3, 2), 1, 1)
    assert torch.equal(module.state["cache"].cpu(), x)


def test_gears_share_the_cache_with_the_general_version():
    gears = [{"batch": 2, "past": past, "new": 1} for past in (0, 2)]
    assert_like_reference(stateful(plain), [[rows()] for _ in range(4)], gears=gears, debug=True)
    assert stored_elements(program_of(stateful(plain), gears[1]).steps) == 2 * 12


def test_a_cache_survives_in_an_arena_that_others_use():
    graph = stateful(plain)
    arena = torch.empty(nox.plan(graph).arena_bytes["cpu"], dtype=torch.uint8)
    module, given = nox.compile(graph, arena=arena), [torch.zeros(2, 2, 1, 3), rows(new=2), rows(), rows(new=3)]
    module.reset_state(past=1)
    for count, x in enumerate(given[1:], 2):
        arena.fill_(255)
        torch.testing.assert_close(module(x)["y0"], torch.cat(given[:count], 2).sum(2))
    assert torch.equal(module.state["cache"], torch.cat(given, 2))


def test_the_manual_memory_api_sees_the_logical_order():
    graph, manager, (old, x) = stateful(plain), nox.MemoryManager(), (rows(new=3), rows())
    manager.initialize(*graph.plan_memory())
    manager.set_tensor("cache", old)
    manager.execute(graph, {"x": x})
    assert torch.equal(manager.get_tensor("cache"), torch.cat([old, x], 2))


def test_copies_of_a_module_keep_the_order_of_its_cache(tmp_path):
    module, (old, x) = nox.compile(stateful(plain)), (rows(new=3), rows())
    module.save(tmp_path / "saved")
    for twin in (module.clone(), pickle.loads(pickle.dumps(module)), nox.load(tmp_path / "saved")):
        twin.state["cache"] = old
        assert twin.profile([x]).kernels
        torch.testing.assert_close(twin(x)["y0"], torch.cat([old, x], 2).sum(2))
        assert twin.state["cache"].is_contiguous() and torch.equal(twin.state["cache"], torch.cat([old, x], 2))


@pytest.mark.parametrize("step", [plain, COPYING["prepended"]], ids=["appended", "prepended"])
def test_a_truncated_state_keeps_its_first_rows(step, target, tmp_path):
    past, new = sympy.symbols("past new")
    graph = stateful(step, nox.Domain(DOMAIN, [past + new <= 8]))
    module, expected = nox.compile(graph, **target), nox.compile(graph, backend="reference")
    if target["backend"] != "reference":
        module.save(tmp_path / "saved")
        module = nox.load(tmp_path / "saved")
    module(rows(3, 4)), module(rows(3, 4))  # so full that no call is allowed
    for dims in ({"past": 5}, {"past": 2, "batch": 2}, {"past": 0}):
        before = module.state["cache"].cpu()
        module.truncate_state(**dims)
        expected.state["cache"] = kept = before[: dims.get("batch"), :, : dims["past"]]
        assert torch.equal(module.state["cache"].cpu(), kept)
        x = rows(len(kept), 2)
        module(x), expected(x)
        assert torch.equal(module.state["cache"].cpu(), expected.state["cache"])


def test_truncating_never_lengthens_a_state():
    module = nox.compile(stateful(plain), backend="reference")
    module.reset_state(past=3)
    module.truncate_state(past=1)
    module(rows(new=2))
    for dims, message in [({"past": 4}, "holds only 3"), ({"new": 1}, "axis of a state"), ({"n": 1}, "no dim")]:
        with pytest.raises(nox.DomainError, match=message):
            module.truncate_state(**dims)
    assert module.state["cache"].shape[2] == 3
