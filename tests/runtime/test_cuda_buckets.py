"""A few CUDA graphs serve a whole domain. No GPU takes part."""

import random
import re

import pytest
import torch

import nox
from nox.runtime.cuda import buckets
from tests.runtime.stand_in_torch import without_a_driver
from tests.runtime.test_cuda_layer import around_cublas, chain
from tests.support import M, N, assert_results, trace

pytestmark = without_a_driver


def compile_chain(rows, columns=(1, 64), **options):
    return nox.compile(trace(chain, (N, M), (N, M), domain={N: rows, M: columns}), device="cuda", **options)


def check(module, *shape):
    x, y = torch.randn(2, *shape)
    assert_results(module(x, y), chain(x, y))


def counts(driver):
    return {what: driver.count(what) for what in ("replay", "launch", "instantiate")}


def test_shapes_that_never_repeat_take_one_graph_launch_each_and_build_nothing(driver):
    module, draws = compile_chain((1, 100_000)), random.Random(0)
    module.warm_up()
    assert 1 < driver.count("instantiate") <= 8 and not driver.count("launch") + driver.count("replay")
    driver.log.clear()
    driver.executes = False
    for _ in range(200):
        x = torch.empty(int(100_000 ** draws.random()), draws.randint(1, 64))
        module(x, x)
    assert counts(driver) == {"replay": 200, "launch": 0, "instantiate": 0}


def test_surplus_programs_change_nothing(driver):
    module = compile_chain((0, 200))
    module.warm_up()
    for shape in ((1, 1), (0, 5), (37, 64), (200, 3)):
        check(module, *shape)


def test_a_graph_is_widened_for_a_larger_shape_of_its_bucket(driver):
    module = compile_chain((1, 200))
    for shape in ((1, 8), (150, 64), (2, 8)):
        check(module, *shape)
    assert counts(driver) == {"replay": 3, "launch": 0, "instantiate": 1}


def test_a_new_shape_at_the_same_addresses_updates_one_node(driver):
    module, memory = compile_chain((1, 200)), torch.randn(3, 64)
    module.warm_up()
    for shape in ((4, 8), (3, 5)):
        x, y, out = (part[: shape[0] * shape[1]].view(shape) for part in memory)
        driver.log.clear()
        assert_results(module.run([x, y], out=[out]), chain(x, y))
    assert driver.count("update") == 1


def test_buckets_beyond_the_capacity_and_graphs_that_fail_are_launched_singly(driver, monkeypatch):
    monkeypatch.setattr(buckets, "CAPACITY", 1)
    module = compile_chain((0, 200))
    driver.failing["cuGraphInstantiateWithFlags"] = 2
    with pytest.warns(UserWarning, match="launched singly"):
        check(module, 3, 8)
    driver.failing.clear()
    for rows in (0, 100):
        check(module, rows, 8)
    assert driver.count("launch") and not driver.count("replay") and not driver.graphs


def test_a_branch_on_dims_and_its_check_stay_within_one_graph(driver):
    def net(x):
        y, branch = chain(x, x), nox.If(N > 3)
        with branch.then() as graph:
            graph.add_output(y.softmax(0) + y[5])
        with branch.else_() as graph:
            graph.add_output(y * 2)
        return branch.outputs[0].softmax(1)

    module = nox.compile(trace(net, (N, 8), domain={N: (1, 40)}), device="cuda")
    module.warm_up()
    driver.log.clear()
    launches = set()
    for n in (2, 9, 3, 30):
        y = chain(x := torch.randn(n, 8), x)
        assert_results(module(x), (y.softmax(0) + y[5] if n > 3 else y * 2).softmax(1))
        launches.add((n > 3, module.stats.launches))
    with pytest.raises(nox.NoxError, match="5"):
        module(torch.randn(4, 8))
    assert counts(driver) == {"replay": 4, "launch": 0, "instantiate": 0} and len(launches) == 2


def test_a_long_stretch_beside_a_library_call_has_graphs_for_all_shapes(driver):
    def net(x):
        for _ in range(3):
            x = chain(x, x)
        return around_cublas(x)

    module = nox.compile(trace(net, ((N, 8), "float64"), domain={N: (1, 40)}), device="cuda")
    module.warm_up()
    driver.log.clear()
    for n in (3, 17):
        assert_results(module(x := torch.randn(n, 8).double()), net(x))
    assert (driver.count("replay"), driver.count("library"), driver.count("instantiate")) == (2, 2, 0)


def test_a_saved_module_keeps_its_buckets(driver, tmp_path):
    compile_chain((1, 200)).save(tmp_path)
    module = nox.load(tmp_path)
    module.warm_up()
    driver.log.clear()
    check(module, 50, 7)
    assert counts(driver) == {"replay": 1, "launch": 0, "instantiate": 0}


def test_edited_host_code_is_not_trusted_to_list_its_grids(driver, tmp_path):
    compile_chain((1, 200)).save(tmp_path)
    path = tmp_path / "module.py"
    path.write_text(re.sub(r"(def steps_programs\(.*\):\n)", r"\1        return ()\n", path.read_text()))
    module = nox.load(tmp_path, rebuild=True)
    for shape in ((1, 8), (1, 8), (1, 8), (1, 8), (150, 64)):
        check(module, *shape)
    assert driver.count("replay") == 1
