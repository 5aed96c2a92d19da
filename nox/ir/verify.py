"""The invariants of the three IRs. A failure is a fault of nox, unless a user's dim escaped from its subgraph."""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.errors import CompileError, ModelError
from nox.ir import scalar as K
from nox.ir.control import If, Loop
from nox.ir.graph import Function, Region, Value
from nox.ir.kernel import Kernel, extent
from nox.runtime import program as P
from nox.symbolic import Dim, Sym


def _require(holds: bool, what: object) -> None:
    if not holds:
        raise CompileError(f"nox broke one of its own invariants: {what}. Please report this, with the model.")


def verify_function(function: Function) -> None:
    """Every value and run-time symbol is defined before it is used, and control flow agrees with its regions."""
    _verify_region(function.body, set(), ())


def verify_types(function: Function) -> None:
    """Each primitive's results have the types that its rule gives. A shape may be spelt in another way."""
    for node in function.body.walk():
        if infer_all := getattr(node.op, "infer_all", None):
            for inferred, value in zip(infer_all(*(x.type for x in node.inputs)), node.outputs, strict=True):
                is_alike = (inferred.dtype, inferred.device, len(inferred.shape)) == (
                    value.dtype,
                    value.device,
                    value.rank,
                )
                may_be_equal = all(S.eq(a, b) != 0 for a, b in zip(inferred.shape, value.shape))
                _require(is_alike and may_be_equal, f"{node.op.label} gives {inferred}, not {value.type}")


def _verify_region(region: Region, outer: set[Value | Sym], last: Sequence[Dim]) -> None:
    known = outer | set(region.params)

    def use(values: Sequence[Value], symbols: frozenset[Sym], where: object) -> None:
        _require(all(value.is_literal or value in known for value in values), f"{where} uses an undefined value")
        for sym in symbols.union(*(value.symbols for value in values)):
            if sym.kind == "bound" and sym not in known:
                raise ModelError(f"{where} uses the dim {sym}, which has a value only inside its If or Loop")

    for node in region.nodes:
        op, where = node.op, node.origin[:1] or node.op.label
        use(node.inputs, frozenset() if op.regions else node.symbols - set(op.binds), where)
        if isinstance(op, If):
            use([], S.symbols(op.condition), where)
            for branch, dims in (
                (op.then, [m.first for m in op.merges]),
                (op.otherwise, [m.second for m in op.merges]),
            ):
                _verify_region(branch, known, dims)
        elif isinstance(op, Loop):
            use([], S.symbols(op.iterations if op.iterations is not None else 0, *(m.first for m in op.merges)), where)
            _verify_region(op.body, known | {op.counter, *op.binds}, [merge.second for merge in op.merges])
        for inner in op.regions:
            kinds = [[(value.dtype, value.device) for value in values] for values in (inner.results, node.outputs)]
            _require(kinds[0] == kinds[1], f"the outputs of {where} differ from the results of its region")
        known.update(node.outputs, op.binds)
    use(region.results, S.symbols(*last), "a result")


def verify_kernel(kernel: Kernel) -> None:
    """Every symbol is an axis, a lookup or a parameter, and every access suits its slot."""
    modifier_axes = kernel.template.modifier.axes if kernel.template and kernel.template.modifier else ()
    axes = (*kernel.rows, *kernel.columns, *modifier_axes)
    known = {*axes, *kernel.dims, *(lookup.symbol for lookup in kernel.lookups)}
    unknown = S.symbols(*kernel.index_expressions(), *map(extent, axes)) - known
    _require(not unknown, f"a kernel uses the unknown symbols {unknown}")
    for scalar in kernel.scalars:
        _require(not isinstance(scalar, K.Read), "a kernel still reads a graph value")
        if isinstance(scalar, K.Load):
            slot = kernel.slots[scalar.slot]
            _require(slot.dtype is scalar.dtype and not slot.written, "a load does not suit its slot")
    for store in kernel.stores:
        slot = kernel.slots[store.slot]
        _require(slot.dtype is store.value.dtype and slot.written, "a store does not suit its slot")


_Ready = set[P.Buffer | Sym | tuple[Dim, int, P.Buffer]]
"""What is written or bound. A tuple is a buffer that is written on one side of the branches that have a condition."""


def verify_version(version: P.Version) -> None:
    """On every path, each buffer is written before it is read and each symbol bound before it is used."""
    ready: _Ready = {b for b in version.buffers() if b.kind not in ("temporary", "output")}
    _verify_steps(version.steps, ready, set())


def _verify_steps(steps: Sequence[P.Step], ready: _Ready, allocated: set[P.Buffer]) -> None:
    for step in steps:
        unbound = {sym for sym in S.symbols(*P.dims_of(step)) if sym.kind != "dim"} - ready
        _require(not unbound, f"{unbound} is used before it is bound")
        _require(ready.issuperset(P.reads(step)), "a buffer is read before it is written")
        _require(allocated.issuperset(b for b in P.writes(step) if b.kind == "output"), "an output is not allocated")
        if isinstance(step, P.Branch):
            paths = [set(ready), set(ready)]
            for side, (block, path) in enumerate(zip(P.blocks(step), paths)):
                path.update(x[2] for x in ready if isinstance(x, tuple) and x[:2] == (step.condition, side))
                _verify_steps(block, path, allocated)
                ready.update((step.condition, side, x) for x in path - ready if isinstance(x, P.Buffer))
            ready |= paths[0] & paths[1]
        elif isinstance(step, P.Repeat):
            inside = ready | {step.counter}
            _verify_steps(step.body, inside, allocated)
            ready.update(item for item in inside if isinstance(item, P.Buffer))  # a stack of no iterations is empty
        elif isinstance(step, P.Commit):
            _require(step is steps[-1], "a step follows the commit")
            _verify_steps(step.steps, ready, allocated)
        elif isinstance(step, P.Allocate):
            allocated.add(step.buffer)
        ready.update(P.writes(step), P.binds(step))
