"""Derives a module's signature from a function, and refuses a domain that cannot serve it."""

from __future__ import annotations

from nox import symbolic as S
from nox.errors import DomainError
from nox.ir.graph import Function
from nox.runtime.signature import Signature, TensorSpec
from nox.symbolic import Dim, Sym


def signature_of(function: Function) -> Signature:
    domain, body = function.domain, function.body
    in_shapes = S.symbols(*(dim for shape in function.declared for dim in shape))
    used = set(in_shapes).union(*(node.symbols for node in body.nodes), *(value.symbols for value in body.results))
    dims = [sym for sym in S.ordered(used) if sym.kind == "dim"]
    if unbounded := [sym.name for sym in dims if sym not in domain.values]:
        suggestion = {
            **{str(key): allowed for key, allowed in domain.ranges.items()},
            **dict.fromkeys(unbounded, (1, 128)),
        }
        raise DomainError(
            f"the dims {unbounded} have no bound, so no arena can be planned; "
            f"give each its own range, as in domain={suggestion}"
        )
    if unknown := [sym.name for sym in dims if sym not in in_shapes and sym.lo < sym.hi]:
        raise DomainError(
            f"the model uses the dims {unknown}, but no input has them; fix each to one value in the domain"
        )

    specs = [
        TensorSpec(name, shape, value.dtype, value.device, ("input", name) in function.channels_last)
        for name, shape, value in zip((*function.input_names, *function.state_names), function.declared, body.params)
    ]
    outputs = []
    for name, value in zip(function.output_names, body.results):
        permuted = ("output", name) in function.channels_last
        shape = (value.shape[0], value.shape[-1], *value.shape[1:-1]) if permuted else value.shape
        outputs.append(TensorSpec(name, shape, value.dtype, value.device, permuted))
    values = {
        sym: allowed for sym, allowed in domain.values.items() if sym in used or sym in S.symbols(*domain.conditions)
    }
    hidden = in_shapes - {dim for shape in function.declared for dim in shape}
    count = len(function.input_names)
    return Signature(
        tuple(specs[:count]),
        tuple(outputs),
        tuple(specs[count:]),
        values,
        tuple(zip(domain.conditions, map(str, domain.constraints))),
        _uses(function, hidden) if hidden else (),
    )


def _uses(function: Function, symbols: frozenset[Sym]) -> tuple[Dim, ...]:
    """The largest expressions over input dims alone in which the model uses these symbols."""
    found: dict[Dim, None] = {}

    def note(dim: Dim) -> Dim:
        if all(sym.kind == "dim" for sym in S.symbols(dim)):
            if S.symbols(dim) & symbols:
                found[dim] = None
        else:
            for atom in S.atoms(dim):
                for part in [atom] if all(s.kind == "dim" for s in atom.symbols) else getattr(atom, "args", ()):
                    note(part)
        return dim

    values = [*function.body.results]
    for node in function.body.walk():
        node.op.map_dims(note)
        values += [*node.inputs, *node.outputs, *(value for region in node.op.regions for value in region.results)]
    for value in values:
        for dim in (*value.shape, *(value.contents or ())):
            note(dim)
    return tuple(found)
