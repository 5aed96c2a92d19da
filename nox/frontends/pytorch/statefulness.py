"""What `forward` leaves behind for the next call.

A trace is the model's first call, and of all that this changes a module keeps only the buffers. So any other change
must be shown not to matter, as that of a cache or a log does not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from nox.errors import UnsupportedError
from nox.frontends.pytorch.attributes import Snapshot, left_unchanged
from nox.frontends.pytorch.programs import calling_torch, mutated_by, user_inputs
from nox.frontends.pytorch.signature import ModelCall
from nox.frontends.pytorch.stand_ins import exporting

_CALLS = 3
_DATA = vars(torch._C.TensorBase)["data"]


@contextlib.contextmanager
def watched(model: torch.nn.Module) -> Iterator[set[str]]:
    """For an export of `model`, which it leaves unchanged. Gives the names of the variables that `forward` changes.

    A buffer that is assigned a tensor of its own shape and type is written in place instead, which makes it state.
    """
    changed, entered = set[str](), list[Snapshot]()

    def leave(module: Any, args: Any, result: Any) -> Any:
        before = entered.pop()
        if entered:  # the model calls itself
            return result
        variables = Snapshot(model).changed_since(before)
        buffers = {id(each._buffers) for each in model.modules()}
        pairs: dict[Any, Any] = {
            x: (before.values.get(x), x.owner.get(x.key)) for x in variables if x.owner_id in buffers
        }
        assigned = {variable: (old, new.clone()) for variable, (old, new) in pairs.items() if _fits(old, new)}
        names = (variable.name for variable in variables - assigned.keys())
        changed.update(name for name in names if "._flat_weight" not in name)  # an RNN's list of its own parameters
        # The result may hold a buffer that is about to be written, or be a container that is about to be put back.
        result = pytree.tree_map_only(torch.Tensor, torch.clone if assigned else lambda x: x, result)
        for old, new in assigned.values():
            old.copy_(new)
        before.restore()
        hooks.close()
        return result

    def enter(*_: Any) -> None:
        entered.append(Snapshot(model))
        hooks.enter_context(_writes_traced())

    with left_unchanged(model) as outside, _constants_kept(model, outside), contextlib.ExitStack() as hooks:
        model.register_forward_pre_hook(enter, prepend=True)
        model.register_forward_hook(leave)
        yield changed


@contextlib.contextmanager
def _constants_kept(model: torch.nn.Module, snapshot: Snapshot) -> Iterator[None]:
    """Protects plain tensor attributes. Export uses fake parameters and buffers, but can modify other tensors."""
    registered = {*map(id, model.parameters()), *map(id, model.buffers())}
    others = (x for x in snapshot.values.values() if type(x) is torch.Tensor and id(x) not in registered)
    copies = [(x.detach(), x._version, x.detach().clone()) for x in others if not x.is_inference()]
    try:
        yield
    finally:
        for x, version, copy in copies:
            if x._version != version:
                x.copy_(copy)


@contextlib.contextmanager
def _writes_traced() -> Iterator[None]:
    """Export's own hook for an assigned buffer mistakes those of submodules, and overwrites values that are in use."""
    with mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks, clear=True), _DataTraced():
        yield


class _DataTraced(TorchFunctionMode):
    """Export does not follow `tensor.data`, and so drops a write through it."""

    def __init__(self) -> None:
        self._owners: dict[torch.Tensor, torch.Tensor] = {}  # traced tensors do not tell which of them share memory

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__" and function.__self__ is _DATA:
            self._owners[data := args[0].detach()] = args[0]
            return data
        if function.__name__ == "__set__" and function.__self__ is _DATA:
            old, new = (str((x.shape, x.stride(), x.storage_offset())) for x in args)
            if self._owners.get(args[1]) is args[0] and old == new:
                return None  # the end of `tensor.data += x`
            raise UnsupportedError(
                "forward assigns to a tensor's .data, which torch cannot trace; "
                "use copy_, and register the tensor as a buffer if it is a plain attribute"
            )
        return function(*args, **(kwargs or {}))


def _fits(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    return old.dtype == new.dtype and statically_known_true(sym_eq(old.shape, new.shape))


def require_repeatable(
    model: torch.nn.Module,
    call: ModelCall,
    examples: Sequence[torch.Tensor],
    traced: ExportedProgram,
    changed: set[str],
) -> None:
    """Refuses a model whose later calls compute anything else than the first, which is `traced`."""
    state = mutated_by(traced)
    operands = tuple(pytree.tree_map(torch.empty_like, (list(examples), state)) for _ in range(_CALLS))
    names = sorted(changed, key=lambda name: (len(name), name))
    problem = (
        f"forward changes {', '.join(names[:4])}{' and more' if names[4:] else ''}, on which later calls may depend, "
        "but a module keeps only buffers from call to call; make the state a tensor of fixed shape and type, and "
        "register it as a buffer with register_buffer"
    )
    try:
        with left_unchanged(model), calling_torch("repeat the call", problem), torch.no_grad(), exporting():
            program = torch.export.export(_Repeated(model, call), operands, strict=False).run_decompositions({})
    except UnsupportedError as error:
        raise UnsupportedError(problem) from error
    if not _calls_are_alike(program):
        raise UnsupportedError(problem)


class _Repeated(torch.nn.Module):
    """Calls a model three times, each with inputs and buffers of its own, and returns their results and next buffers.

    What the first call changed and the second did not is settled. What the second changed too may take any value in
    time, so the third call finds it unknown. If that call changes nothing else, it stands for all that follow.
    """

    def __init__(self, model: torch.nn.Module, call: ModelCall) -> None:
        super().__init__()
        self.model, self._arguments = model, call.arguments

    def forward(self, first: Any, second: Any, third: Any) -> Any:
        with left_unchanged(self.model), _writes_traced():
            results, after_first = [self._call(*first)], Snapshot(self.model)
            results.append(self._call(*second))
            drifting = Snapshot(self.model).changed_since(after_first)
            for variable in drifting:
                with contextlib.suppress(IndexError):  # of a list that has shrunk
                    variable.set(_UNKNOWN)
            before_third = Snapshot(self.model)
            results.append(self._call(*third))
            owners = {variable.owner_id for variable in before_third.values}  # others came with a new value
            if any(x.owner_id in owners for x in Snapshot(self.model).changed_since(before_third) - drifting):
                _UNKNOWN.decide()
        return results

    def _call(self, inputs: Sequence[torch.Tensor], state: Mapping[str, torch.Tensor]) -> list[Any]:
        places = []
        for name, value in state.items():
            path, _, key = name.rpartition(".")
            owner = self.model.get_submodule(path)
            members: Any = owner._buffers if key in owner._buffers else owner._parameters
            places.append((members, key, members[key]))
            members[key] = value.clone()
        args, kwargs = self._arguments(inputs)
        results = [*pytree.tree_leaves(self.model(*args, **kwargs)), *(members[key] for members, key, _ in places)]
        for members, key, original in places:
            members[key] = original
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in results]


class _Unknown:
    """An unknown value, whose results are unknown too. It may not decide a branch or be stored in a known tensor."""

    def absorb(self, *args: Any, **kwargs: Any) -> _Unknown:
        return self

    def decide(self, *args: Any) -> NoReturn:
        raise ValueError("the call depends on a value that earlier calls changed")

    def __getattr__(self, name: str) -> _Unknown:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or "out" in (kwargs or ())
        return _UNKNOWN.decide() if is_write else _UNKNOWN


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(_Unknown, f"__{_name}__", _Unknown.absorb)
    setattr(_Unknown, f"__r{_name}__", _Unknown.absorb)
for _name in ("neg", "abs", "invert", "lt", "le", "eq", "ne", "gt", "ge", "call", "getitem", "setitem"):
    setattr(_Unknown, f"__{_name}__", _Unknown.absorb)
for _name in ("bool", "int", "float", "index", "len", "iter", "contains", "hash"):
    setattr(_Unknown, f"__{_name}__", _Unknown.decide)
_UNKNOWN = _Unknown()


def is_unknown(x: Any) -> bool:
    """Whether it depends on what earlier calls changed, in the trace of `require_repeatable`."""
    return x is _UNKNOWN


def _calls_are_alike(program: ExportedProgram) -> bool:
    """Whether each call's results are the same expressions of its own operands, with random numbers of its own."""
    operands = user_inputs(program)
    results: Any = program.graph.output_node().args[0]
    if len(results) != program.call_spec.out_spec.num_leaves:  # one of the model's tensors was written to
        return False
    numbers: dict[Any, int] = {}
    expressions, draws, count = [], [], len(operands) // _CALLS
    for i, returned in enumerate(pytree.tree_unflatten(results, program.call_spec.out_spec)):
        known = _leaves(program) | {
            node: f"operand {k}" for k, node in enumerate(operands[i * count : (i + 1) * count])
        }
        needed = _ancestors(program.graph, returned)
        for node in needed:
            if node not in known:
                key = node.target, repr(fx.map_arg((node.args, node.kwargs), known.__getitem__))
                known[node] = f"value {numbers.setdefault(key, len(numbers))}"
        expressions.append(repr(fx.map_arg(returned, known.__getitem__)))
        draws += [node for node in needed if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    return len(set(expressions)) == 1 and len(set(draws)) == len(draws)


def _leaves(program: ExportedProgram) -> dict[fx.Node, str]:
    """Each call makes its own literals and subgraphs, so these are told by their contents."""
    leaves = {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        leaves[node] = node.name
        if spec.kind is InputKind.CONSTANT_TENSOR:
            data: Any = program.constants[str(spec.target)]
            contents = data.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            leaves[node] = f"{data.dtype}{data.shape} {hash(contents)}"
    for node in program.graph.find_nodes(op="get_attr", sort=False):
        body = program.graph_module.get_submodule(str(node.target)).graph
        places = {each: i for i, each in enumerate(body.nodes)}
        leaves[node] = repr(
            [(x.op == "call_function" and x.target, fx.map_arg((x.args, x.kwargs), places.__getitem__)) for x in places]
        )
    return leaves


def _ancestors(graph: fx.Graph, results: Sequence[Any]) -> list[fx.Node]:
    """The nodes that the results are computed from, in order."""
    needed = {each for each in results if isinstance(each, fx.Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]
