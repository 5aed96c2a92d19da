"""Writes docs/operators.md from a conformance run. The other back ends' results are kept as the file has them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx

from nox.onnx.definitions import schema_of
from nox.onnx.operator import OPERATORS

PATH = Path(__file__).parent.parent / "docs" / "operators.md"
_COLUMNS = {"reference": "Reference", "c": "C", "triton": "Triton"}
_NOT_RUN = "not run"

_PAGE = """\
# ONNX operators

`python -m bench.conformance --backend NAME --table` writes this page. It runs the node test cases of onnx {version}
that are deterministic, have only nodes of the default domain, and take and give only tensors of nox's 13 types.
Results are compared with each case's own tolerance, and integers exactly. Triton runs in its interpreter on the CPU.

## Totals

{totals}

An *unsupported* case raises `UnsupportedError`. An *inexact* case misses by a few roundings where it expects another
implementation's own rounding: `INEXACT` in `bench/conformance.py` names each one with its reason.

## The default domain

The numbers are the cases that pass. The cases of an operator include the `_expanded` ones, which run the standard's
function body for it. An operator with no case is tested in `tests/onnx/`.
You can also [add an operator](adding-an-op.md#an-onnx-operator).

{operators}

## Other domains

{others}
"""


def write(backend: str, verdicts: Sequence[tuple[str, str]], path: Path = PATH) -> None:
    """`verdicts` has the operator and the verdict of each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|"))
    kept = {row[0]: row[-len(_COLUMNS) :] for row in rows}

    def cells(row: str, result: object) -> list[object]:
        old = kept.get(row, [_NOT_RUN] * len(_COLUMNS))
        return [result if column == backend else cell for column, cell in zip(_COLUMNS, old)]

    counts = Counter(verdict for _, verdict in verdicts)
    totals = [["Pass", *cells("Pass", f"{counts['pass']} of {len(verdicts)} ({counts['pass'] / len(verdicts):.1%})")]]
    totals += [[row, *cells(row, counts[row.lower()])] for row in ("Inexact", "Unsupported", "Wrong", "Crash")]
    cases, passes = Counter(name for name, _ in verdicts), Counter(name for name, v in verdicts if v == "pass")
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    operators = [[n, _definition(n), cases[n], *(cells(n, passes[n]) if cases[n] else [""] * 3)] for n in names]
    domains = sorted({domain for domain, _ in OPERATORS if domain})
    others = [f"`{domain}`: {', '.join(sorted(n for d, n in OPERATORS if d == domain))}." for domain in domains]
    page = _PAGE.format(
        version=onnx.__version__,
        totals=_table(["Cases", *_COLUMNS.values()], totals),
        operators=_table(["Operator", "Defined by", "Cases", *_COLUMNS.values()], operators),
        others="\n\n".join(others),
    )
    path.write_text(page)


def _definition(name: str) -> str:
    schema = schema_of("", name, onnx.defs.onnx_opset_version())
    if ("", name) in OPERATORS:
        return "nox"
    return "its function body" if schema.has_function or schema.has_context_dependent_function else "*not supported*"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
