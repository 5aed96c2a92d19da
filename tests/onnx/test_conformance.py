"""The standard's node cases: all of them on the reference back end, and a fixed sample through generated code."""

import dataclasses
import zlib
from collections import Counter

import pytest

from bench import conformance, operator_table

PARTS = 8
SAMPLE_EVERY = 25


def share(part, parts):
    """A share of the cases. It goes by their names, so it stays the same when the standard adds others."""
    return [case for case in conformance.cases() if zlib.crc32(case.name.encode()) % parts == part]


def assert_conforms(cases, backend):
    outcomes = [conformance.run_case(case, backend) for case in cases]
    assert [(each.case.name, each.detail) for each in outcomes if each.verdict in ("wrong", "crash")] == []
    assert Counter(each.verdict for each in outcomes)["pass"] >= 0.95 * len(cases) > 0


@pytest.mark.parametrize("part", range(PARTS))
def test_every_node_case_passes_or_is_refused_on_the_reference(part):
    assert_conforms(share(part, PARTS), "reference")


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_a_sample_of_node_cases_passes_through_generated_code(backend):
    assert_conforms(share(0, SAMPLE_EVERY), backend)


def test_the_runner_tells_the_verdicts_apart():
    cases = {case.name: case for case in conformance.cases()}
    add, (total,) = cases["test_add"], cases["test_add"].outputs
    variants = [
        (add, "pass"),
        (dataclasses.replace(add, outputs=[total * 1.01]), "wrong"),
        (dataclasses.replace(add, outputs=[total.astype("float64")]), "wrong"),
        (dataclasses.replace(add, outputs=[total[None]]), "wrong"),
        (dataclasses.replace(add, outputs=[total * 1.01], name="test_dft_inverse"), "wrong"),
        (dataclasses.replace(add, inputs=[]), "crash"),
        (cases["test_image_decoder_decode_png_rgb"], "unsupported"),
    ]
    assert [conformance.run_case(case, "reference").verdict for case, _ in variants] == [v for _, v in variants]


def test_a_run_rewrites_only_its_own_column_of_the_table(tmp_path):
    path = tmp_path / "operators.md"
    operator_table.write("reference", [("Add", "pass"), ("Add", "pass")], path)
    assert "| Add |" not in path.read_text()
    operator_table.write("triton", [("Add", "pass"), ("Add", "wrong")], path)
    assert "| Add | 2 | 2 | not run | 1 |" in path.read_text()
    assert "| Wrong | 0 | not run | 1 |" in path.read_text()
    operator_table.write("c", [("Add", "pass"), ("Add", "pass")], path)
    assert "| Add | 2 | 2 | 2 | 1 |" in path.read_text()
