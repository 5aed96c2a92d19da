"""What `F` and a tensor's methods mean when a case is written as an ONNX model.

ONNX Runtime has few kernels for narrow types, so every tensor is float32, int64 or bool. Dims are int64 scalars.
"""

import functools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

TYPES = {"float32": TensorProto.FLOAT, "int64": TensorProto.INT64, "bool": TensorProto.BOOL}

_UNARY = (
    "Abs Floor Ceil Round Tanh Sigmoid Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Exp Log Sqrt Gelu"
)
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "minimum": "Min", "maximum": "Max"}
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}
_END = 2**63 - 1


class Inexpressible(Exception):
    """ONNX has no such operator, or defines it otherwise."""


def widest(dtype):
    return "float32" if "float" in dtype else "bool" if dtype == "bool" else "int64"


def _operator(name, swapped=False):
    return lambda a, b: getattr(a.F, name)(*((b, a) if swapped else (a, b)))


class Value:
    def __init__(self, functions, name, dtype, rank):
        self.F, self.name, self.dtype, self.rank = functions, name, dtype, rank

    def __getattr__(self, name):
        return functools.partial(getattr(self.F, name), self)

    @property
    def shape(self):
        return self.F.shape_of(self)

    def __getitem__(self, key):
        *whole, index = key if isinstance(key, tuple) else [key]
        return self.F.select(self, len(whole), index)

    def __neg__(self):
        return self.F.node("Neg", self)

    def __invert__(self):
        return self.F.node("Not" if self.dtype == "bool" else "BitwiseNot", self)

    __add__, __sub__, __mul__, __mod__, __truediv__ = map(_operator, ("add", "sub", "mul", "remainder", "divide"))
    __radd__, __rsub__, __rmul__ = (_operator(name, swapped=True) for name in ("add", "sub", "mul"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))
    __hash__ = object.__hash__
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "xor", "shift", "shift"))
    __floordiv__, __matmul__, __pow__ = map(_operator, ("floor_divide", "matmul", "pow"))


class Functions:
    def __init__(self):
        self.nodes, self._count = [], 0

    def fresh(self, dtype, rank):
        self._count += 1
        return Value(self, f"t{self._count}", dtype, rank)

    def node(self, op, *inputs, dtype=None, rank=None, **attributes):
        """By default the result has the first input's type, and the highest rank of any."""
        result = self.fresh(dtype or inputs[0].dtype, max(x.rank for x in inputs) if rank is None else rank)
        self.nodes.append(helper.make_node(op, [x.name for x in inputs], [result.name], **attributes))
        return result

    def lift(self, x, dtype="int64"):
        if isinstance(x, Value):
            return self.cast(x, dtype)
        array = np.asarray(x, dtype)
        return self.node("Constant", dtype=dtype, rank=array.ndim, value=numpy_helper.from_array(array))

    def vector(self, items):
        if not any(isinstance(item, Value) for item in items):
            return self.lift(list(items))
        return self.cat([self.unsqueeze(self.lift(item), 0) for item in items], 0)

    def __getattr__(self, name):
        if name.capitalize() in _UNARY.split():
            return functools.partial(self.node, name.capitalize())
        if name in _BINARY:
            return lambda a, b: self.node(_BINARY[name], *self._alike(a, b))
        if name in _COMPARISONS:
            return lambda a, b: self.node(_COMPARISONS[name], *self._alike(a, b), dtype="bool")
        if name in ("and_", "or_", "xor"):
            op = name.strip("_").capitalize()
            return lambda a, b: self.node(op if a.dtype == "bool" else f"Bitwise{op}", a, self.lift(b, a.dtype))
        if name[-2:] in ("1d", "2d", "3d"):
            return getattr(self, name[:-2])
        raise Inexpressible

    def _alike(self, *operands):
        """As numbers of one type."""
        is_float = any(isinstance(x, Value) and x.dtype == "float32" for x in operands)
        return [self.lift(x, "float32" if is_float else "int64") for x in operands]

    def _on_numbers(self, op, x, *others, **attributes):
        return self.cast(self.node(op, *self._alike(x), *others, **{"rank": x.rank, **attributes}), x.dtype)

    def cast(self, x, dtype):
        dtype = widest(dtype)
        return x if x.dtype == dtype else self.node("Cast", x, dtype=dtype, to=TYPES[dtype])

    def bitcast(self, x, dtype):
        return x

    def ne(self, a, b):
        return ~self.eq(a, b)

    def where(self, condition, a, b):
        numbers = self._alike(a, b)
        return self.cast(self.node("Where", condition, *numbers, dtype=numbers[0].dtype), b.dtype)

    def masked_fill(self, x, mask, value):
        return self.where(mask, value, x)

    def relu(self, x):
        return self.node("Relu", x) if x.dtype == "float32" else self.maximum(x, 0)

    def clamp(self, x, low, high):
        return self.node("Clip", *self._alike(x, low, high))

    def nan_to_num(self, x, nan, high, low):
        x = self.where(self.eq(x, np.inf), high, self.where(self.eq(x, -np.inf), low, x))
        return self.where(self.node("IsNaN", x, dtype="bool"), nan, x)

    def pow(self, a, b):
        return self.node("Pow", *self._alike(a, b))

    def divide(self, a, b):
        return self.node("Div", *self._alike(a, b))

    def _dividing(self, op, a, b, **attributes):
        """An integer over 0 gives 0."""
        if a.dtype == "float32" or not isinstance(b, Value):
            return self.node(op, *self._alike(a, b), **attributes)
        return self.where(self.eq(b, 0), 0, self.node(op, a, self.where(self.eq(b, 0), 1, b), **attributes))

    def fmod(self, a, b):
        return self._dividing("Mod", a, b, fmod=1)

    def remainder(self, a, b):
        return self._dividing("Mod", a, b) if a.dtype == "int64" else self.no_such_operator

    def div(self, a, b, rounding_mode):
        whole = self._dividing("Div", a, b)
        return whole if rounding_mode == "trunc" else whole - self.ne(self.fmod(a, b), self.remainder(a, b))

    def floor_divide(self, a, b):
        """Of extents, which are not negative."""
        return self.divide(a, b)

    def shape_of(self, x):
        return self.node("Shape", x, dtype="int64", rank=1)

    def arange(self, n):
        return self.node("Range", *self._alike(0, n, 1), rank=1)

    def permute(self, x, order):
        return self.node("Transpose", x, perm=order)

    def transpose(self, x, first, second):
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def reshape(self, x, shape):
        return self.node("Reshape", x, self.vector(shape), rank=len(shape), allowzero=1)

    def flatten(self, x):
        return self.reshape(x, [self.node("Size", x, dtype="int64", rank=0)])

    def unsqueeze(self, x, axis):
        return self.node("Unsqueeze", x, self.vector([axis]), rank=x.rank + 1)

    def expand(self, x, shape):
        return self.node("Expand", x, self.vector([abs(n) if isinstance(n, int) else n for n in shape]))

    def repeat(self, x, counts):
        return self.node("Tile", x, self.vector(counts))

    def slice_axis(self, x, axis, start, end, step):
        if step < 0 and start is not None:  # ONNX moves a start that is too low onto the first element
            raise Inexpressible
        start, end = (
            (0 if step > 0 else -1) if start is None else start,
            (_END if step > 0 else -_END) if end is None else end,
        )
        return self.node("Slice", x, *(self.vector([each]) for each in (start, end, axis, step)))

    def flip(self, x, axis):
        return self.slice_axis(x, axis, None, None, -1)

    def select(self, x, axis, index):
        index = self.lift(index)
        return self.node("Gather", x, index, axis=axis, rank=x.rank - 1 + index.rank)

    def tril(self, x, diagonal):
        return self._on_numbers("Trilu", x, self.lift(diagonal), upper=0)

    def pad(self, x, amounts, mode, fill=0):
        rest, mode = [0] * (x.rank - len(amounts) // 2), {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        pads = self.vector([*rest, *amounts[::2][::-1], *rest, *amounts[1::2][::-1]])
        return self._on_numbers("Pad", x, pads, self._alike(x, fill)[1], mode=mode)

    def cat(self, parts, axis):
        return self.node("Concat", *parts, axis=axis)

    def gather(self, x, axis, index):
        return self.node("GatherElements", x, index, axis=axis)

    def scatter(self, x, axis, index, source):
        return self.node("ScatterElements", x, index, source, axis=axis)

    def scatter_reduce(self, x, axis, index, source, how):
        reduction = {"sum": "add", "amax": "max", "amin": "min"}[how]
        return self.node("ScatterElements", x, index, source, axis=axis, reduction=reduction)

    def compress(self, x, condition, axis):
        return self.node("Compress", x, condition, axis=axis)

    def masked_select(self, x, mask):
        return self.node("Compress", x, self.flatten(mask), rank=1)

    def nonzero(self, x):
        return self.permute(self.node("NonZero", x, dtype="int64", rank=2), [1, 0])

    def _reduce(self, op, x, axes=None, keep=False, dtype=None):
        if op == "Prod" and x.dtype != "float32":
            raise Inexpressible("ONNX Runtime saturates a product of integers")
        axes = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
        rank = x.rank - len(axes) * (not keep)
        return self.node(f"Reduce{op}", *self._alike(x), self.vector(axes), rank=rank, keepdims=int(keep))

    sum, prod, amax, amin, mean = map(functools.partialmethod, [_reduce] * 5, ("Sum", "Prod", "Max", "Min", "Mean"))

    def any(self, x, axes, keep):
        return self.sum(x, axes, keep) > 0

    def all(self, x, axes, keep):
        return ~self.any(~x, axes, keep)

    def argmax(self, x, axis, keep, op="ArgMax"):
        return self.node(op, x, dtype="int64", rank=x.rank - (not keep), axis=axis, keepdims=int(keep))

    argmin = functools.partialmethod(argmax, op="ArgMin")

    def softmax(self, x, axis):
        return self.node("Softmax", x, axis=axis)

    def log_softmax(self, x, axis):
        return self.node("LogSoftmax", x, axis=axis)

    def layer_norm(self, x, shape, eps):
        return self.node("LayerNormalization", x, self.expand(self.lift([1], "float32"), shape), epsilon=eps)

    def cumsum(self, x, axis, dtype):
        return self.node("CumSum", x, self.lift(axis))

    def sort(self, x, dim, stable, descending=False):
        count, results = self.vector([x.shape[dim]]), [self.fresh(x.dtype, x.rank), self.fresh("int64", x.rank)]
        names = [x.name, count.name], [each.name for each in results]
        self.nodes.append(helper.make_node("TopK", *names, axis=dim, largest=int(descending)))
        return results

    def argsort(self, x, **options):
        return self.sort(x, **options)[1]

    def matmul(self, a, b):
        return self.node("MatMul", a, b)

    matmul_by_blocks = matmul

    def conv(self, x, w, stride=1, padding=0, dilation=1, groups=1, op="Conv"):
        n = x.rank - 2
        return self.node(op, x, w, strides=[stride] * n, pads=[padding] * 2 * n, dilations=[dilation] * n, group=groups)

    conv_transpose = functools.partialmethod(conv, op="ConvTranspose")

    def max_pool(self, x, size, stride, padding, ceil_mode, op="MaxPool", **others):
        n, others = x.rank - 2, {name: int(value) for name, value in {"ceil_mode": ceil_mode, **others}.items()}
        return self.node(op, x, kernel_shape=[size] * n, strides=[stride] * n, pads=[padding] * 2 * n, **others)

    avg_pool = functools.partialmethod(max_pool, op="AveragePool")
