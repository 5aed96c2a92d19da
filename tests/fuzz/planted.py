"""Plants one-line mistakes in a copy of nox, one at a time, and sees that the quick tests catch each."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.fuzz.workers import ROOT


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    right: str
    wrong: str
    tests: str = "test_random_graphs.py -k generated"

    def planted_in(self, source):
        if source.count(self.right) != 1:
            raise LookupError(f"{self.path} no longer has {self.right!r} exactly once; update {__file__}")
        return source.replace(self.right, self.wrong)


_in_gradient = functools.partial(Fault, tests="test_random_gradients.py -k reference")
_in_split = functools.partial(Fault, tests="test_random_splits.py -k reference")

FAULTS = [
    Fault(
        "fusion: a reduction joins a kernel with rows of another length",
        "nox/codegen/fusion/fuser.py",
        "if columns and S.product(map(extent, columns)) !=",
        "if group.columns and S.product(map(extent, columns)) !=",
    ),
    Fault(
        "fusion: a masked read forgets the mask of its user",
        "nox/codegen/fusion/group.py",
        "self.node.inputs[operand], self.mask * mask",
        "self.node.inputs[operand], mask",
    ),
    Fault(
        "fusion: two loops are merged though a division tells them apart",
        "nox/codegen/fusion/axes.py",
        "if isinstance(atom, S.CallAtom) for arg in atom.args\n",
        "if isinstance(atom, S.CallAtom) for arg in atom.args[1:]\n",
    ),
    Fault(
        "indexing: a pad reads one element too many",
        "nox/ops/indexing.py",
        "(1 if high == 0 else S.lt(i, n))",
        "(1 if high == 0 else S.le(i, n))",
    ),
    Fault(
        "indexing: an extent that is 1 only at run time is not broadcast",
        "nox/ops/views.py",
        "i if old == new else i * S.ge(old, 2)",
        "i if old != 1 else 0",
    ),
    Fault(
        "indexing: a transpose applies its permutation, not the inverse",
        "nox/ops/views.py",
        "index[self.axes.index(axis)]",
        "index[self.axes[axis]]",
    ),
    Fault(
        "packing: a buffer from outside a loop dies in its first iteration",
        "nox/memory/liveness.py",
        "first, last = min(first, start), max(last, stop)",
        "first = min(first, start)",
    ),
    Fault(
        "packing: a result overwrites an operand that is read at other places",
        "nox/codegen/coalesce.py",
        "source.numel == target.numel and self._may_overwrite(step, source, target)",
        "source.numel == target.numel",
    ),
    Fault(
        "packing: a buffer is sized for one element too few",
        "nox/memory/sizes.py",
        "max(self._search(buffer.numel), 0)",
        "max(self._search(buffer.numel) - 1, 0)",
    ),
    _in_split(
        "split: every rank adds a whole tensor to a partial sum",
        "nox/ops/collectives.py",
        "placement == PARTIAL and self.rank > 0",
        "placement == PARTIAL and self.rank > 1",
    ),
    _in_split(
        "split: gathered parts are joined, though they were dealt in turn",
        "nox/ops/collectives.py",
        "views.move_axis(b, x, 0, axis + 2)",
        "views.move_axis(b, x, 0, axis + 1)",
    ),
    _in_gradient(
        "gradient: equal operands of a maximum each get all of it",
        "nox/ir/scalar_ops.py",
        "own.equals(other).where(g * 0.5,",
        "own.equals(other).where(g,",
    ),
    _in_gradient(
        "gradient: that of a square root is a thousandth too large",
        "nox/ir/scalar_ops.py",
        "g / (2 * y)",
        "g / (1.998 * y)",
    ),
    _in_gradient(
        "gradient: a slice with a negative step is not turned round",
        "nox/ops/views.py",
        "grad, start = flip(b, grad, axis), start + (count - 1) * step",
        "start = start + (count - 1) * step",
    ),
    _in_gradient(
        "gradient: an extent that is 1 only at run time is not summed",
        "nox/ops/views.py",
        "if b.simplify(repeats := S.negate(S.eq(old, new))) != 0:",
        "if b.simplify(repeats := S.negate(S.eq(old, new))) == 1:",
    ),
    _in_gradient(
        "gradient: elements that are gathered twice get only one share",
        "nox/ops/indexing.py",
        'Scatter(self.sources, "add", True, self.wrap)',
        "Scatter(self.sources, None, True, self.wrap)",
    ),
    _in_gradient(
        "gradient: a scatter does not hide what it overwrites",
        "nox/ops/indexing.py",
        "g if self.combine else merged(None, g, zeros)",
        "g",
    ),
    _in_gradient(
        "gradient: attention's softmax forgets that its weights sum to 1",
        "nox/ops/attention.py",
        "mean = (grad * result).sum(-1, keepdims=True)",
        "mean = 0 * (grad * result).sum(-1, keepdims=True)",
    ),
    _in_gradient(
        "gradient: a loop reads what it kept in the forward order",
        "nox/autodiff/loops.py",
        "node.op.length - 1 - loop.counter",
        "loop.counter",
    ),
    _in_gradient(
        "gradient: a branch drops a value that only the other side reads",
        "nox/autodiff/branches.py",
        "if any(draft.parts.of.get(x) for draft in drafts)",
        "if drafts[0].parts.of.get(x)",
    ),
]


def main(only_in_gradients=False):
    faults = [fault for fault in FAULTS if fault.name.startswith("gradient") or not only_in_gradients]
    missed = 0
    with tempfile.TemporaryDirectory(prefix="nox-planted-") as folder:
        for name in ("nox", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for tests in dict.fromkeys(fault.tests for fault in faults):
            if failed := _first_failure(folder, tests):
                sys.exit(f"{failed} fails with no fault planted")
        for fault in faults:
            path = Path(folder, fault.path)
            path.write_text(fault.planted_in(source := path.read_text()))
            failed = _first_failure(folder, fault.tests)
            path.write_text(source)
            print(f"{fault.name}: {f'caught by {failed}' if failed else 'MISSED'}", flush=True)
            missed += not failed
    return int(missed > 0)


def _first_failure(folder, tests):
    """The copy is the current folder, and so comes before an installed nox."""
    command = [sys.executable, "-B", "-m", "pytest", "-xv", *f"tests/fuzz/{tests}".split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        sys.exit(f"the tests could not run:\n{done.stdout}{done.stderr}")
    return re.findall(r"\.py::(\S+)", done.stdout)[-1] if done.returncode else None  # the last one, if it crashed
