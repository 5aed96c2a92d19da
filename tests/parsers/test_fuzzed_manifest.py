"""A manifest with wrong types, missing keys, huge numbers or deep nests, with or without a fresh checksum."""

import copy
import json

import pytest
import sympy
import torch

import nox
from nox.artifact import folder
from nox.loading import open_artifact
from tests.parsers.cases import case, generators, mutated
from tests.support import N

ODD_VALUES = [None, True, 1.5, float("nan"), "", "../x", "sum", [], [[]], ["sum"], {}, {"low": 1}, -1, 2**31, 2**70]
X, AT = torch.arange(6.0), torch.tensor([4, 0])


def model():
    with nox.Graph(domain=nox.Domain({N: (1, 8)}, [sympy.Min(N**2, 99) // 2 <= 24])) as graph:
        graph.add_state("total", nox.Tensor("total", (2,)), [0, 1])
        picked = nox.Tensor("x", (2 * N,)).index_select(0, nox.Tensor("at", (2,), "int64")) * torch.tensor([2.0, 3.0])
        graph.set_state("total", graph.get_state("total") + picked)
        graph.add_output(graph.get_state("total"), "y")
    return graph


def places(nest):
    for key, part in nest.items() if isinstance(nest, dict) else enumerate(nest):
        yield nest, key
        if isinstance(part, dict | list):
            yield from places(part)


def spoil(rng, manifest):
    """Never a sound value of the right type: a sealed lie about the code is beyond what loading can check."""
    nest, key = rng.choice(list(places(manifest)))
    old, choice = nest[key], rng.random()
    if choice < 0.2 and isinstance(nest, dict):
        del nest[key]
    elif choice < 0.35:
        for _ in range(rng.choice([1, 40, 250, 600])):
            nest[key] = rng.choice([[nest[key]], ["**", nest[key], 64], ["sum", [2, nest[key], 3]]])
    else:
        others = [x for x in ODD_VALUES if type(x) is not type(old) or type(x) is int]
        nest[key] = copy.deepcopy(rng.choice(others))
    return f"{key}: {old!r:.200} in {nest!r:.300}"


def use(path, runs):
    if not runs:
        loaded = open_artifact(path)
        return str(loaded.compiled.plan), loaded.domain
    module = nox.load(path)
    assert [y.tolist() for y in module(X, AT).values()] == [[8, 1]]
    assert module.state["total"].tolist() == [8, 1]
    with pytest.raises(nox.NoxError):
        module(X, AT + 2)
    return repr(module), str(module.plan), module.domain.volume(), module.inputs


@pytest.mark.parametrize("options", [{"backend": "c"}, {"backend": "triton"}, {"arch": "sm_90"}], ids=str)
def test_a_spoilt_manifest_gives_a_right_result_or_a_clear_error(options, tmp_path):
    path, runs = tmp_path / "model.nox", "arch" not in options
    nox.compile(model(), **options).save(path)
    text = (path / "manifest.json").read_text()
    use(path, runs)
    for rng in generators(cost=1 if options.get("backend") == "c" else 2):
        manifest = json.loads(text)
        change = spoil(rng, manifest)
        (path / "manifest.json").write_text(json.dumps(manifest | {"checksum": folder._seal(manifest)}))
        with case(change):
            use(path, runs)
        (path / "manifest.json").write_text(mutated(rng, text), errors="surrogateescape")
        with case("a slip in the text"):
            use(path, runs)


@pytest.mark.parametrize("key", ["outputs", "inputs"])
@pytest.mark.parametrize("change", [lambda items: [], lambda items: items * 2], ids=["none", "twice"])
def test_a_manifest_that_lists_more_or_less_than_its_module_uses_is_refused(key, change, tmp_path):
    nox.compile(model()).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["signature"][key] = change(manifest["signature"][key])
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"checksum": folder._seal(manifest)}))
    with pytest.raises(nox.ModelError, match=rf"manifest.json is damaged: it lists \d+ {key}"):
        nox.load(tmp_path)
