"""Plants one-line mistakes in a copy of nox, one at a time, and sees that the quick tests catch each."""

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

    def planted_in(self, source):
        if source.count(self.right) != 1:
            raise LookupError(f"{self.path} no longer has {self.right!r} exactly once; update {__file__}")
        return source.replace(self.right, self.wrong)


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
]


def main():
    missed = 0
    with tempfile.TemporaryDirectory(prefix="nox-planted-") as folder:
        for name in ("nox", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if failed := _first_failure(folder):
            sys.exit(f"{failed} fails with no fault planted")
        for fault in FAULTS:
            path = Path(folder, fault.path)
            path.write_text(fault.planted_in(source := path.read_text()))
            failed = _first_failure(folder)
            path.write_text(source)
            print(f"{fault.name}: {f'caught by {failed}' if failed else 'MISSED'}", flush=True)
            missed += not failed
    return int(missed > 0)


def _first_failure(folder):
    """The copy is the current folder, and so comes before an installed nox."""
    command = [sys.executable, "-B", "-m", "pytest", "-xv", "tests/fuzz/test_random_graphs.py", "-k", "generated"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        sys.exit(f"the tests could not run:\n{done.stdout}{done.stderr}")
    return re.findall(r"\.py::(\S+)", done.stdout)[-1] if done.returncode else None  # the last one, if it crashed
