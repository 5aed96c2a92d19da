"""Decision trees. A program walks a tile of rows by trees in step, until all its walks have reached a leaf."""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.triton import spelling, template
from nox.codegen.triton.frame import Frame, conjunction
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.schedule import longest
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.tile import ACROSS, DOWN, Access, Tile, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Operand
from nox.ir.scalar_ops import identity
from nox.ops.primitive import ints
from nox.ops.trees import FEATURE, IF_ABOVE, IF_AT_MOST, IF_NAN, THRESHOLD, WalkTrees
from nox.runtime.program import Launch
from nox.symbolic.printer import PRODUCT

_VARIABLES = "row group column start tree walks link is_test node feature element threshold way leaf terms running"
_MOST_COLUMNS = 32  # wider leaves are shared among programs, each of which walks the trees
_MOST_TERMS = 2048  # of the leaves' values in one step


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """Tiles of (rows, trees in one step, columns)."""
    assert kernel.template
    _, _, roots, values = kernel.template.operands
    trees, width = ints([roots.shape[1], values.shape[1]])
    columns, options = min(power_of_two(width), _MOST_COLUMNS), []
    for most in (256, 128, 512):
        walks = min(most, _MOST_TERMS // columns)
        step = min(power_of_two(trees), walks // 2)
        rows = max(min(walks // step, power_of_two(longest(kernel.rows[:1], settings))), 2)
        options.append(Variant((rows, step, columns), 4))
    return list(dict.fromkeys(options))


def print_walk(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, (height, step, columns) = launch.kernel, variant.tile
    assert kernel.template and isinstance(kernel.template.op, WalkTrees)
    (x, nodes, roots, values), op = kernel.template.operands, kernel.template.op.op
    (count, fields), (_, trees), (leaves, width) = (ints(table.shape) for table in (nodes, roots, values))
    frame = Frame(launch, settings, _VARIABLES.split())
    row = template.side(frame, "row", kernel.rows[0], height, DOWN)
    group = template.side(frame, "group", kernel.rows[1], 1)
    column = template.side(frame, "column", kernel.rows[2], columns, ACROSS)
    programs, definitions = spread(frame, [row, group, column])

    def load(operand: Operand, start: S.Dim, offset: str, *mask: str, other: str = "0") -> str:
        offset = f"({offset})" if start == 0 else f"({frame.dim(start, PRODUCT)} + {offset})"
        return Access(frame.address(operand.slot, offset), frame.mask(operand.slot, offset, mask)).load(other)

    def field(which: int | str) -> str:
        return load(nodes, nodes.at(0, 0), f"node + {which}", "is_test")

    start, wide = spelling.literal(identity(op, DataType.FLOAT64), DataType.FLOAT64), DataType.FLOAT64
    way = f"tl.where(element <= threshold, {IF_AT_MOST}, {IF_ABOVE})"
    across = "[:, None, :]" if columns > 1 else ""
    is_term = ["walks[:, :, None]", *([f"{column.inside}{across}"] if column.inside else [])]
    lines = template.lines_of(
        "trees",
        definitions,
        rows=height,
        step=step,
        columns=columns,
        trees=trees,
        tests=count - leaves,
        fields=fields,
        start=start,
        op=op,
        inside=conjunction([*filter(None, [row.inside]), f"tree < {trees}"]),
        root=load(roots, roots.at(group.position, 0), "tree + tl.zeros_like(row)", "walks"),
        feature=field(FEATURE),
        element=load(x, x.at(row.position, 0), "feature", "is_test"),
        threshold=f"{field(THRESHOLD)}.to({spelling.type_name(x.dtype)}, bitcast=True)",
        way=f"tl.where(element != element, {IF_NAN}, {way})" if fields > IF_NAN else way,
        next=field("way"),
        terms=load(
            values, values.at(0, 0), f"{frame.widened('leaf')} * {width} + column{across}", *is_term, other=start
        ),
        combined=spelling.apply(op, wide, [Text("running"), Text("terms")]).code,
        epilogue=template.epilogue(Tile(frame, row, group, column), "running", wide),
    )
    summary = f"A program takes {height} rows down the trees of one group, {step} trees at a time."
    return frame.finish(name, summary, lines, programs, variant)


TEMPLATES.add(TritonTemplate(variants, print_walk), WalkTrees)
