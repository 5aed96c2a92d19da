"""A module that is split is saved for its number of ranks, and offers all that another module does."""

import copy
import functools
import json
import pickle
import shutil

import pytest
import torch

import nox
from nox.artifact import archive, folder, parts
from nox.cli import main
from nox.compiler.targets import binary_type
from nox.module.module import Module
from tests.sharding.team import on_ranks
from tests.training.support import ROWS, Twins, perceptron, rows

SHARD = {"cache": 1, "total": 0}


def cache_graph():
    weight, cache = torch.randn(4, 7, generator=torch.Generator().manual_seed(0)), nox.Tensor("cache", ("length", 7))
    with nox.Graph(domain={"length": (0, 16), "n": (1, 4)}, state_tensors={"cache": cache}) as graph:
        graph.add_state("total", nox.Tensor("total", (7,)), torch.arange(7.0))
        new = nox.Tensor("x", ("n", 4)) @ weight
        graph.set_state("cache", nox.cat([graph.get_state("cache"), new]))
        graph.set_state("total", graph.get_state("total") + new.sum(0))
        graph.add_output(graph.get_state("cache").sum(0) + graph.get_state("total"), "y")
    return graph


@functools.cache
def _compiled(mesh):
    return nox.compile(cache_graph(), mesh=mesh, shard=SHARD)


def assert_as_whole(module):
    whole = nox.compile(cache_graph(), backend="reference")
    x, out = torch.randn(3, 4), torch.empty(7)
    for act in (
        lambda m: m(x),
        lambda m: m.run([x], out=[out])["y"].clone(),
        lambda m: m.truncate_state(length=4),
        lambda m: m(x[:1]),
        lambda m: m.state.update(cache=torch.ones(2, 7), total=-torch.arange(7.0)),
        lambda m: m.warm_up(),
        lambda m: m(x),
        lambda m: m.reset_state(length=2),
        lambda m: m(x),
    ):
        torch.testing.assert_close(act(module), act(whole))
        torch.testing.assert_close(dict(module.state), dict(whole.state))


def use_every_feature(mesh, path):
    module = _compiled(mesh).clone()
    assert_as_whole(module)
    before = dict(module.state)
    assert any(kernel.name.startswith("all_") for kernel in module.profile([torch.ones(2, 4)], 1).kernels)
    torch.testing.assert_close(dict(module.state), before)
    page = module.report(path / f"{mesh.get_rank()}.html").read_text()
    assert "<td>cache</td><td>state</td><td>float32[length, 7]</td><td>a part of axis 1</td><td>shard= pins" in page
    assert f"<td>{module.plan.collectives[0].kind}</td>" in page.partition('id="collectives"')[2]
    arena = torch.empty(1 << 16, dtype=torch.uint8)
    assert_as_whole(nox.compile(cache_graph(), mesh=mesh, shard=SHARD, debug=True, arena=arena))
    for refused in (pickle.dumps, copy.deepcopy, lambda m: m.export_c(path / "c")):
        with pytest.raises(nox.UnsupportedError, match="split among 2 ranks"):
            refused(module)


def test_a_split_module_offers_what_another_does(tmp_path):
    on_ranks(2, use_every_feature, tmp_path)


def save_and_load(mesh, paths):
    module, path = _compiled(mesh), paths[mesh.get_rank()]
    module.save(path)
    loaded = nox.load(path, mesh=mesh)
    assert (loaded.plan.splits, loaded.plan.collectives) == (module.plan.splits, module.plan.collectives)
    assert_as_whole(loaded)
    loaded.save(path)
    assert_as_whole(nox.load(path, mesh=mesh, rebuild=True))


def names_in(path):
    return sorted(each.name for each in path.iterdir())


def test_it_replaces_a_plain_artifact_and_is_replaced_by_one(tmp_path):
    plain = nox.compile(cache_graph())
    plain.save(path := tmp_path / "m.nox")
    own = names_in(path)
    (path / "notes.txt").write_text("kept")
    on_ranks(2, save_and_load, [path, path])
    assert names_in(path) == ["manifest.json", "notes.txt", "rank0", "rank1"]
    plain.save(path)
    assert (names_in(path), names_in(tmp_path)) == (sorted([*own, "notes.txt"]), ["m.nox"])


def test_ranks_need_no_common_folder_and_their_parts_can_be_joined(tmp_path):
    on_ranks(2, save_and_load, paths := [tmp_path / "a/m.nox", tmp_path / "b/m.nox"])
    assert [names_in(path) for path in paths] == [["manifest.json", "rank0"], ["manifest.json", "rank1"]]
    on_ranks(2, refuse_load, paths[0], nox.ModelError, "lacks the part of rank 1")
    shutil.copytree(paths[1] / "rank1", paths[0] / "rank1")
    on_ranks(2, load, paths[0])


def save(mesh, path):
    _compiled(mesh).save(path)


def load(mesh, path):
    assert_as_whole(nox.load(path, mesh=mesh))


def refuse_load(mesh, path, error, text):
    with pytest.raises(error, match=text):
        nox.load(path, mesh=mesh)


def test_an_artifact_that_does_not_fit_is_refused_on_all_ranks(tmp_path):
    on_ranks(3, save, path := tmp_path / "m.nox")
    on_ranks(2, save, path)
    assert names_in(path) == ["manifest.json", "rank0", "rank1"]
    on_ranks(2, save, other := tmp_path / "other.nox")
    for given in (path, path / "rank0"):
        with pytest.raises(nox.InputError, match=r"saved for 2 ranks.*mesh="):
            nox.load(given)
    with pytest.raises(nox.InputError, match="DeviceMesh"):
        nox.load(path, mesh=2)
    on_ranks(3, refuse_load, path, nox.DeviceError, "saved for 2 ranks, but the mesh has 3")
    on_ranks(2, refuse_load, path / "rank0", nox.ModelError, "the part of rank 0, and this is rank 1")
    shutil.rmtree(path / "rank1")
    shutil.move(other / "rank1", path)
    on_ranks(2, refuse_load, path, nox.ModelError, "different saves")
    (path / "rank1/module.py").write_text("")
    on_ranks(2, refuse_load, path, nox.ModelError, "damaged: module.py")
    nox.compile(cache_graph()).save(path)
    on_ranks(2, refuse_load, path, nox.DeviceError, "saved for one process")


def fail_to_save(mesh, path):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(nox.InputError, match="No space left"):
        if mesh.get_rank() == 1:
            patch.setattr(folder.Writer, "finish", fill_the_disk)
        save(mesh, path)
    with pytest.raises(nox.InputError, match="is no nox artifact"):
        save(mesh, [path, path.parent][mesh.get_rank()])
    load(mesh, path)


def test_a_save_that_fails_on_one_rank_leaves_the_old_artifact(tmp_path):
    on_ranks(2, save, path := tmp_path / "m.nox")
    before = {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}
    on_ranks(2, fail_to_save, path)
    assert {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()} == before


def save_a_bundle(mesh, path):
    modules = nox.compile_together(dict.fromkeys("ab", cache_graph()), mesh=mesh, shard=dict.fromkeys("ab", SHARD))
    contents = {name: module.contents for name, module in modules.items()}
    archive.save_together(path, contents, {"config.json": b"{}"}, {"n": 1}, modules["a"].ranks)
    with parts.loading(mesh, None) as (ranks, _):
        loaded, record, at = archive.load_together(path, binary_type, read_by=functools.partial(parts.reading, ranks))
    assert (record, (at / "config.json").read_text()) == ({"n": 1}, "{}")
    assert_as_whole(Module(*loaded["b"], ranks=ranks))


def test_modules_that_share_weights_are_saved_together(tmp_path):
    on_ranks(2, save_a_bundle, tmp_path / "m.nox")


def resume(mesh, path):
    twins, batch = Twins(perceptron(), rows(5), **ROWS, mesh=mesh), rows(7)
    twins.train([rows(4), rows(5)])
    twins.step.save(path)
    copies = nox.load(path, mesh=mesh), twins.step.clone()
    for module in (twins.step, *copies):
        module(*batch)
    for module in copies:
        torch.testing.assert_close(dict(module.state), dict(twins.step.state), rtol=0, atol=0)


def test_a_saved_step_trains_on(tmp_path):
    on_ranks(2, resume, tmp_path / "step.nox")


def test_the_command_line_shows_it_and_says_how_to_run_it(tmp_path, capsys):
    on_ranks(2, save, path := tmp_path / "m.nox")
    assert main(["inspect", str(path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["ranks"], facts["state"][0]["shape"], facts["runs_here"]) == (2, ["length", 7], False)
    assert main(["inspect", str(path)]) == 0
    assert "split among 2 ranks" in capsys.readouterr().out
    for command in (["run"], ["bench"], ["export", "-o", str(tmp_path / "c")]):
        assert main([command[0], str(path), *command[1:]]) != 0
        assert "split among 2 ranks" in capsys.readouterr().err
    (path / "rank1/module.py").write_text("")
    assert main(["inspect", str(path)]) != 0
