"""Fusion. Nodes are visited from last to first, so each sees all that its users demand of it.

A node joins the kernels that read it if that repeats no work. Otherwise it gets storage and starts a kernel of its own,
which its producers may join in turn. Work thus only ever moves later, past no check and no binding of a dim.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nox import symbolic as S
from nox.codegen.fusion.axes import invert
from nox.codegen.fusion.group import Anchor, Demand, Group, Site, Write, all_axes, fresh_axes
from nox.codegen.fusion.mask_tables import Bands
from nox.codegen.fusion.masks import Masks
from nox.codegen.fusion.prologues import Prologues
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.control import ReadDim
from nox.ir.graph import Node, Region, TensorType, Value
from nox.ir.kernel import ScoreModifier, extent
from nox.ops.elementwise import Cast, Map, uniform
from nox.ops.indexing import Concat, Pad
from nox.ops.marks import Recalled
from nox.ops.primitive import Order, Primitive, Templated, ViewPrimitive
from nox.ops.reduction import Reduce
from nox.ops.views import Broadcast
from nox.passes.layouts import Address, Layouts
from nox.symbolic import Dim, Shape, Sym
from nox.utils.logging import get_logger

MAX_DEFINITIONS = 192  # in one kernel, which bounds the time to build it
MAX_READS = 4  # at how many different indices a node is computed in place
MAX_REMATERIALISED_COST = 12
SMALL_KERNEL_ELEMENTS = 2**16  # which take a GPU less time than a launch
_LOAD_COST = 1
_QUANTISING_CASTS = (Cast(DataType.INT8), Cast(DataType.UINT8))

log = get_logger(__name__)


@dataclass(frozen=True)
class Fusion:
    groups: dict[Node, list[Group]]  # the kernels that run in each node's place
    operands: dict[Node, list[Address]]  # of the nodes that the host runs


def fuse(
    body: Region,
    layouts: Layouts,
    stored: Collection[Value],
    appended: Collection[Value],
    joining: Mapping[Node, Node],
    checks_first: bool,
    wide_devices: Collection[str],
) -> Fusion:
    """The `stored` values must get their own kernels, as must the `appended`, which start with their operand.

    Each node in `joining` is stored by the kernel of a later one that has its shape. With `checks_first`, no kernel
    both scatters and reports its indices. On `wide_devices`, a small kernel repeats work to save a launch.
    """
    fuser = _Fuser(body, layouts, {*stored, *appended}, appended, joining, checks_first, wide_devices)
    fuser.visit(body)
    return Fusion(fuser.groups, fuser.operands)


class _Fuser:
    def __init__(
        self,
        body: Region,
        layouts: Layouts,
        stored: Collection[Value],
        appended: Collection[Value],
        joining: Mapping[Node, Node],
        checks_first: bool,
        wide_devices: Collection[str],
    ) -> None:
        self._wide_devices, self._joining = wide_devices, joining
        self.layouts, self.stored, self.appended, self.checks_first = layouts, stored, appended, checks_first
        self.groups: dict[Node, list[Group]] = defaultdict(list)
        self.operands: dict[Node, list[Address]] = {}
        self.positions = {node: i for i, node in enumerate(body.walk())}
        self._demands: dict[Value, dict[Demand, None]] = defaultdict(dict)
        self._addressed_at: dict[Value, list[int]] = defaultdict(list)
        self._free_cost: dict[Value, int] = {}  # of values that are computed from no tensor at all
        self._pads: dict[Value, int] = {}  # how many pads in a row lead to a value
        self._per_row: dict[Value, Dim] = {}  # what follows from a reduction, and how many elements that reads
        self._epilogues: set[Value] = set()  # what a template could compute and store in any place
        self._kept: set[Value] = set()  # for a backward pass
        self._recalled: set[Value] = set()  # what is cheaply made of those
        self._masks = Masks(self.positions)
        self._prologues = Prologues(self, body, stored, self._epilogues)
        for node in self.positions:
            self._classify(node)

    def order(self, value: Value) -> Order:
        return self.layouts.order(value)

    def demand(self, demand: Demand) -> None:
        self._demands[demand.read.value][demand] = None

    def is_rematerialised(self, value: Value) -> bool:
        if value in self.stored or value in self._kept:
            return False
        if (op := value.made_by(Primitive)) and op.is_rematerialised:
            return True
        return value in self._free_cost or (value.made_by(Pad) is not None and self._pads[value] <= MAX_READS)

    def is_mask(self, value: Value, in_mask: bool) -> bool:
        return value not in self.stored and self._masks.is_mask(value, in_mask)

    def bands(self, value: Value) -> Bands | None:
        return self._masks.bands(value)

    def visit(self, region: Region) -> None:
        for node in reversed(region.nodes):
            op = node.op
            for inner in op.regions:
                self.visit(inner)
            is_fetch = isinstance(op, ReadDim) and node.inputs[0].contents is None
            if is_fetch or op.is_external:
                self.operands[node] = [self._address(value, self.positions[node]) for value in node.inputs]
            elif node in self._joining:
                (group,) = self.groups[self._joining[node]]
                site, index = Site(self, group, node), group.writes[0].index
                site.store(index, site.lower(index))
            elif isinstance(op, Primitive):
                self._place(node, op, region)

    def _classify(self, node: Node) -> None:
        op, inputs = node.op, node.inputs
        if not isinstance(op, Primitive):
            return
        if isinstance(op, Pad | ViewPrimitive):
            self._pads[node.output] = self._pads.get(inputs[0], 0) + isinstance(op, Pad)
        if isinstance(op, Recalled):  # what is kept is stored where it is made, and what is cheap is made of it anew
            self._free_cost[node.output] = _LOAD_COST
            self._kept.add(self._address(inputs[0], self.positions[node]).base)
        elif isinstance(op, Broadcast) and inputs[0] in self._recalled:  # each repetition would compute it again
            self._free_cost[node.output] = _LOAD_COST
            self._free_cost.pop(self.layouts.address(inputs[0]).base, None)
        elif op.recompute_cost is not None:
            costs = [
                0 if _is_number(value) else self._free_cost.get(value, MAX_REMATERIALISED_COST + 1) for value in inputs
            ]
            if (cost := sum(costs) + op.recompute_cost) <= MAX_REMATERIALISED_COST:
                self._free_cost[node.output] = cost
        if isinstance(op, Recalled) or (node.output in self._free_cost and not self._recalled.isdisjoint(inputs)):
            self._recalled.add(node.output)
        if isinstance(op, Reduce):
            self._per_row[node.output] = inputs[0].type.numel
        elif op.is_elementwise and (swept := [self._per_row[x] for x in inputs if x in self._per_row]):
            self._per_row[node.output] = swept[0]
        follows = (op.is_elementwise or op.is_permutation) and not self._epilogues.isdisjoint(inputs)
        if follows or (isinstance(op, Templated) and not op.is_external):
            self._epilogues.add(node.output)

    def _address(self, value: Value, position: int, padding: float | None = None) -> Address:
        address = self.layouts.address(value, padding)
        self._addressed_at[address.base].append(position)
        return address

    def _place(self, node: Node, op: Primitive, region: Region) -> None:
        value = node.output
        demands = list(self._demands.pop(value, ()))
        if self._is_small(value, demands):
            demands = _without_masked_twins(demands)
        others_used_at = [at for other in node.outputs[1:] for at in self._used_at(other)]
        if value in self.stored or value in self._addressed_at:
            refusal: str | None = "it is needed in memory"
        elif others_used_at and all(min(others_used_at) <= demand.group.position for demand in demands):
            refusal = "another of its results is needed before its user runs"
        elif not demands:
            return
        else:
            refusal = self._refusal(node, region, demands)
        if refusal is None and (pair := _as_pair(node, demands)):
            self.define(node, *pair)
        elif refusal is None:
            for demand in demands:
                self.define(node, demand)
        elif host := self._host(node, region, demands):
            self.define(node, host)
            host.group.writes.append(Write(value, host.read.index, host.read))
        else:
            log.debug("not fused", op=node.op.label, origin=node.origin, reason=refusal)
            op.write(_Writing(self, node, region))

    def _is_small(self, value: Value, demands: Sequence[Demand]) -> bool:
        """Whether one kernel wants the value several times, and computing it as often takes less than a launch."""
        if len(demands) < 2 or any(each.group is not demands[0].group for each in demands) or demands[0].group.anchor:
            return False
        points = S.product(map(extent, demands[0].group.loops))
        return value.device in self._wide_devices and S.bounds(points)[1] <= SMALL_KERNEL_ELEMENTS

    def _used_at(self, value: Value) -> list[int]:
        return [*(demand.group.position for demand in self._demands.get(value, ())), *self._addressed_at.get(value, ())]

    def _refusal(self, node: Node, region: Region, demands: Sequence[Demand]) -> str | None:
        """Why the node cannot be computed where it is read, if it cannot."""
        op = node.op
        assert isinstance(op, Primitive)
        if any(demand.group.region is not region for demand in demands):
            return "it is read in a subgraph"
        if len(demands) > MAX_READS or any(len(each.group.definitions) >= MAX_DEFINITIONS for each in demands):
            return "the kernel would be too large"
        if isinstance(op, ViewPrimitive):  # any other view is looked through, and never asked for
            return "its index would be too intricate"
        if op.needs_storage([value.type for value in node.inputs]):
            return "it is written part by part"
        if isinstance(op, Concat) and self._epilogues.issuperset(node.inputs):
            return "templates can write its parts in place"
        is_cut_off = any(each.group.anchor or each.group.rows is not None or each.read.mask != 1 for each in demands)
        if op in _QUANTISING_CASTS and is_cut_off and node.output in self._epilogues:
            return "its template cannot join this kernel, and can store it in fewer bytes than its own result"
        if not op.suits_score_modifier and any(demand.modifier_axes is not None for demand in demands):
            return "a template's score modifier reads it"
        if isinstance(op, Reduce | Templated):
            pair = _as_pair(node, demands)
            demand, *others = pair[:1] if pair else demands
            group, read = demand.group, demand.read
            if (
                others
                or read.mask != 1
                or group.collides
                or group.anchor
                or S.symbols(*read.index) & set(group.lookups)
            ):
                return "it is not read exactly once, plainly"
            if isinstance(op, Reduce):
                return self._row_refusal(node, op, demand)
            return self._anchor_refusal(node, demand, len(demands))
        work: Dim = 0
        for demand in demands:
            axes = demand.group.axes_of(*demand.read.index, demand.read.mask)
            loops = demand.group.loops if demand.modifier_axes is None else demand.modifier_axes
            if axes != set(loops[: len(axes)]) and (
                node.output not in self._per_row or demand.modifier_axes is not None
            ):
                return "it would be recomputed in an inner loop"
            work += S.product(map(extent, axes))
        numel = node.output.type.numel
        if self._is_small(node.output, demands):
            return None
        if all(demand.read.mask == 1 for demand in demands):
            return None if S.at_most(work, numel) else "it would be recomputed"
        # Padding may double the work. Padding to whole blocks dwarfs a small tensor, so there the largest one counts.
        is_blocked = S.bounds(work)[1] <= 1.125 * S.bounds(numel)[1]
        return None if is_blocked or S.at_most(work, 2 * numel) else "it would be recomputed"

    def _row_refusal(self, node: Node, op: Reduce, demand: Demand) -> str | None:
        group, rows = demand.group, frozenset(demand.group.axes_of(*demand.read.index))
        if not rows <= set(group.axes) or group.rows not in (None, rows):
            return "the kernel has other rows"
        columns = group.columns or [axis for axis in group.axes if axis not in rows]
        if columns and S.product(map(extent, columns)) != S.product(node.inputs[0].shape[axis] for axis in op.axes):
            return "the kernel has rows of another length"
        return None if S.at_most(S.product(map(extent, rows)), node.output.type.numel) else "it would be recomputed"

    def _anchor_refusal(self, node: Node, demand: Demand, together: int) -> str | None:
        if demand.group.rows is not None:
            return "the kernel has reductions"
        return "the kernel does not read each element once" if _renaming(node, demand, together) is None else None

    def _host(self, node: Node, region: Region, demands: Sequence[Demand]) -> Demand | None:
        """The first user, if it visits each element once and can store the value for the others on its way."""
        if not demands or node.output in self.stored or not isinstance(node.op, Map | Cast):
            return None
        first, *others = sorted(demands, key=lambda demand: demand.group.position)
        group = first.group
        later = [*(demand.group.position for demand in others), *self._addressed_at.get(node.output, ())]
        if group.anchor or group.collides or first.read.mask != 1 or any(at <= group.position for at in later):
            return None
        # A statistic of the user's own rows, such as their quantisation scale, is stored once for each of them.
        rows = frozenset(group.axes_of(*first.read.index))
        is_statistic = frozenset() < rows < set(group.axes) and group.rows in (None, rows)
        is_statistic = is_statistic and self._per_row.get(node.output) == S.product(map(extent, group.axes))
        if self._refusal(node, region, [first]):
            return None
        if group.rows is None and not is_statistic:  # a template may take it instead, or take both
            is_kept_epilogue = node.output in self._kept and node.output in self._epilogues
            is_alike = first.read.index == group.writes[0].index and group.root.output.shape == node.output.shape
            return first if is_kept_epilogue and is_alike and isinstance(group.root.op, Map | Cast) else None
        if self._goes_across_rows(node.output, first) and (
            node.output in self._epilogues or node.output in self._per_row
        ):
            return None
        loops = [axis for axis in group.loops if axis in rows or not is_statistic]
        if invert(S.flatten(first.read.index, node.output.shape), loops, node.output.type.numel, 0) is None:
            return None
        group.keep_rows(rows)
        return first

    def _goes_across_rows(self, value: Value, demand: Demand) -> bool:
        """Whether the user keeps the innermost axis. The value's own template or reductions could not join it."""
        innermost = next((demand.read.index[axis] for axis in self.order(value)[::-1] if value.shape[axis] != 1), 0)
        is_swept = not S.symbols(*demand.read.index).isdisjoint(demand.group.columns)
        return is_swept and not S.symbols(innermost).isdisjoint(demand.group.rows or ())

    def define(self, node: Node, demand: Demand, partner: Demand | None = None) -> None:
        group, read = demand.group, demand.read
        site = Site(self, group, node, read.mask, demand.modifier_axes)
        if isinstance(node.op, Templated):
            group.anchor = self._anchor(site, node.op, demand, 2 if partner else 1)
            group.definitions[read] = K.Hole(read.dtype, "result")
            if partner:
                group.definitions[partner.read] = K.Hole(read.dtype, "partner")
            return
        if isinstance(node.op, Reduce):
            group.keep_rows(group.axes_of(*read.index))
        group.definitions[read] = site.lower(read.index)

    def _anchor(self, site: Site, op: Templated, demand: Demand, together: int) -> Anchor:
        node, group = site.node, site.group
        prologue = self._prologues.of(node, op, group.region)
        addressed = range(1 if prologue else 0, op.addressed(len(node.inputs)))
        operands = [self._address(node.inputs[i], group.position, op.padding(i)) for i in addressed]
        group.nodes.add(node)
        modifier = None
        if prologue:
            modifier = prologue.computation
            group.nodes.update(prologue.nodes)
            for value in prologue.loaded:
                self._addressed_at[value].append(group.position)
        elif spliced := op.score_modifier(site.inputs):
            axes, index = all_axes("h", spliced[0])
            loops = tuple(axis for axis in axes if axis.limit != 0)
            modifier = ScoreModifier(axes, *spliced[1](Site(self, group, node, 1, loops), index))
        renaming = _renaming(node, demand, together)
        assert renaming is not None
        return Anchor(node, all_axes("m", node.output.shape)[0], renaming, tuple(operands), modifier, bool(prologue))


@dataclass(frozen=True)
class _Writing:
    """Starts the kernels that fill the storage of one node's result."""

    fuser: _Fuser
    node: Node
    region: Region

    @property
    def inputs(self) -> list[TensorType]:
        return [value.type for value in self.node.inputs]

    @property
    def holds_first_operand(self) -> bool:
        return self.node.output in self.fuser.appended

    @property
    def checks_first(self) -> bool:
        return self.fuser.checks_first

    def each_element(self) -> None:
        value = self.node.output
        site, index = self.kernel(value.shape)
        whole = K.Read(value.dtype.compute, value, index, 1)
        site.store(index, whole)
        self.fuser.define(self.node, Demand(site.group, whole))

    def kernel(self, shape: Shape, collides: bool = False) -> tuple[Site, Shape]:
        fuser, node = self.fuser, self.node
        axes, index = fresh_axes(shape, range(len(shape)) if collides else fuser.order(node.output))
        fuser.groups[node].append(Group(node, self.region, fuser.positions[node], axes, collides, nodes={node}))
        return Site(fuser, fuser.groups[node][-1], node), index


def _without_masked_twins(demands: Sequence[Demand]) -> list[Demand]:
    """A read under a mask becomes the same read without one, where the kernel makes that too."""
    kept = []
    for demand in demands:
        twin = replace(demand, read=K.Read(demand.read.dtype, demand.read.value, demand.read.index, 1))
        if twin != demand and twin in demands:
            demand.group.definitions[demand.read] = twin.read
        else:
            kept.append(demand)
    return kept


def _is_number(value: Value) -> bool:
    return uniform(value) is not None or (value.contents is not None and value.constant is None)


def _renaming(node: Node, demand: Demand, together: int = 1) -> dict[Sym, Dim] | None:
    """The axes of the reading kernel in terms of those of a template's result, if it reads each element once.

    With `together`, the demand is for the first of so many neighbours along the last axis.
    """
    *outer, last = node.output.shape or (1,)
    *index, column = all_axes("m", node.output.shape)[1] or (0,)
    read = S.exact_quotient(S.flatten(demand.read.index, node.output.shape), together)
    if read is None or (count := S.exact_quotient(last, together)) is None:
        return None
    target = S.flatten((*index, column // together), (*outer, count))
    return invert(read, demand.group.axes, S.product((*outer, count)), target)


def _as_pair(node: Node, demands: Sequence[Demand]) -> tuple[Demand, Demand] | None:
    """The demands for an element of a template's result and for the next, if these are all and it can pair them."""
    if not (isinstance(node.op, Templated) and node.op.pairs_columns and len(demands) == 2):
        return None
    if demands[0].group is not demands[1].group or demands[0].read.mask != demands[1].read.mask:
        return None
    first, second = (S.flatten(each.read.index, node.output.shape) for each in demands)
    if first - second == 1:
        return demands[1], demands[0]
    return (demands[0], demands[1]) if second - first == 1 else None
