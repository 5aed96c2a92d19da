"""Writes docs/operators.md from a conformance run. The other back ends' results are kept as the file has them."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx

from nox.onnx.definitions import schema_of
from nox.onnx.operator import OPERATORS

PATH = Path(__file__).parent.parent / "docs" / "operators.md"
_COLUMNS = {"reference": "Reference", "c": "C", "triton": "Triton"}
_NOT_RUN = "not run"
_KINDS = _BY_NOX, _BY_BODY, _MISSING = "Defined by nox", "Expanded from their function bodies", "Not supported"

_PAGE = """\
# ONNX operators

`python -m bench.conformance --backend NAME --table` writes this page, and `--ops Conv,Pad` runs single operators. It
runs the node test cases of onnx {version} that are deterministic and use only the default domain, `ai.onnx.ml` and
tensors of nox's 13 types, including those that expand an operator's function body. Floats are compared with each
case's own tolerance, and integers exactly. Triton runs in its interpreter. Operators with no case are tested in
`tests/onnx/`.

{totals}

An *inexact* case expects another implementation's rounding; `INEXACT` in `bench/conformance.py` gives each reason. Only
these operators do not pass all their cases:

{misses}

## The default domain

{default}

## Other domains

{others}
"""


def write(backend: str, verdicts: Sequence[tuple[str, str]], path: Path = PATH) -> None:
    """`verdicts` has the operator and the verdict of each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|"))
    kept = {row[0]: row[-len(_COLUMNS) :] for row in rows}
    nothing_run = [_NOT_RUN] * len(_COLUMNS)

    def cells(row: str, result: object, default: list[str] = nothing_run) -> list[str]:
        return [str(result) if column == backend else cell for column, cell in zip(_COLUMNS, kept.get(row, default))]

    counts = Counter(verdict for _, verdict in verdicts)
    totals = [["Pass", *cells("Pass", f"{counts['pass']} of {len(verdicts)} ({counts['pass'] / len(verdicts):.1%})")]]
    totals += [[row, *cells(row, counts[row.lower()])] for row in ("Inexact", "Unsupported", "Wrong", "Crash")]

    passes = Counter(name for name, verdict in verdicts if verdict == "pass")
    misses = []
    for name, cases in sorted(Counter(name for name, _ in verdicts).items()):
        # An operator that the page does not list passed all its cases on each back end that has run.
        unlisted = [cell if cell == _NOT_RUN else str(cases) for cell in kept.get("Pass", nothing_run)]
        passed = cells(name, passes[name], unlisted)
        if not set(passed) <= {str(cases), _NOT_RUN}:
            misses.append([name, cases, *passed])

    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    kinds = {name: _definition(name) for name in names}
    domains = sorted({domain for domain, _ in OPERATORS if domain})
    page = _PAGE.format(
        version=onnx.__version__,
        totals=_table(["Cases", *_COLUMNS.values()], totals),
        misses=_table(["Operator", "Cases", *_COLUMNS.values()], misses),
        default="\n\n".join(_list(f"**{kind}**", [n for n in names if kinds[n] == kind]) for kind in _KINDS),
        others="\n\n".join(_list(f"`{each}`", sorted(n for d, n in OPERATORS if d == each)) for each in domains),
    )
    path.write_text(page)


def _definition(name: str) -> str:
    if ("", name) in OPERATORS:
        return _BY_NOX
    schema = schema_of("", name, onnx.defs.onnx_opset_version())
    return _BY_BODY if schema.has_function or schema.has_context_dependent_function else _MISSING


def _list(title: str, names: Sequence[str]) -> str:
    return textwrap.fill(f"{title}: {', '.join(names)}.", width=120)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
