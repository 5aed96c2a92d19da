"""The operators and methods of a `Tensor`. Each is a factory of the op library, with the tensor as an argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nox import functional as F
from nox.graph.tensor import Tensor

__all__ = ["Tensor", "TensorMethods"]


def _reflected(factory: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: factory(other, self)


def _cast_to(dtype: str) -> Callable[[Any], Tensor]:
    return lambda self: F.cast(self, dtype)


class TensorMethods:
    """To type checkers and editors, the base class of `Tensor`. At run time its members are copied there, below."""

    __getitem__, __neg__, __abs__, __invert__ = F.getitem, F.neg, F.abs, F.bitwise_not
    __add__, __radd__ = F.add, _reflected(F.add)
    __sub__, __rsub__ = F.sub, _reflected(F.sub)
    __mul__, __rmul__ = F.mul, _reflected(F.mul)
    __truediv__, __rtruediv__ = F.div, _reflected(F.div)
    __floordiv__, __rfloordiv__ = F.floor_divide, _reflected(F.floor_divide)
    __mod__, __rmod__ = F.remainder, _reflected(F.remainder)
    __pow__, __rpow__ = F.pow, _reflected(F.pow)
    __matmul__, __rmatmul__ = F.matmul, _reflected(F.matmul)
    __and__, __rand__ = F.bitwise_and, _reflected(F.bitwise_and)
    __or__, __ror__ = F.bitwise_or, _reflected(F.bitwise_or)
    __xor__, __rxor__ = F.bitwise_xor, _reflected(F.bitwise_xor)
    __lshift__, __rlshift__ = F.bitwise_left_shift, _reflected(F.bitwise_left_shift)
    __rshift__, __rrshift__ = F.bitwise_right_shift, _reflected(F.bitwise_right_shift)
    __lt__, __le__, __gt__, __ge__ = F.lt, F.le, F.gt, F.ge
    __eq__, __ne__ = F.eq, F.ne  # type: ignore[assignment]

    float, half, double, long = map(_cast_to, ("float32", "float16", "float64", "int64"))

    # In alphabetical order.
    abs, acos, acosh, adaptive_avg_pool = F.abs, F.acos, F.acosh, F.adaptive_avg_pool
    adaptive_avg_pool1d, adaptive_avg_pool2d = F.adaptive_avg_pool1d, F.adaptive_avg_pool2d
    adaptive_avg_pool3d, adaptive_max_pool = F.adaptive_avg_pool3d, F.adaptive_max_pool
    adaptive_max_pool1d, adaptive_max_pool2d = F.adaptive_max_pool1d, F.adaptive_max_pool2d
    adaptive_max_pool3d, add, addmm, affine_grid, all = F.adaptive_max_pool3d, F.add, F.addmm, F.affine_grid, F.all
    amax, amin, any, arange, argmax, argmin, argsort = F.amax, F.amin, F.any, F.arange, F.argmax, F.argmin, F.argsort
    asin, asinh, atan, atan2, atanh, avg_pool = F.asin, F.asinh, F.atan, F.atan2, F.atanh, F.avg_pool
    avg_pool1d, avg_pool2d, avg_pool3d, batch_norm = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d, F.batch_norm
    bernoulli, bitcast, bitwise_and, bitwise_left_shift = F.bernoulli, F.bitcast, F.bitwise_and, F.bitwise_left_shift
    bitwise_not, bitwise_or, bitwise_right_shift = F.bitwise_not, F.bitwise_or, F.bitwise_right_shift
    bitwise_xor, bmm, broadcast_tensors, broadcast_to = F.bitwise_xor, F.bmm, F.broadcast_tensors, F.broadcast_to
    bucketize, cast, cat, ceil, celu, chunk, clamp = F.bucketize, F.cast, F.cat, F.ceil, F.celu, F.chunk, F.clamp
    clamp_max, clamp_min, clip, clone, compress = F.clamp_max, F.clamp_min, F.clip, F.clone, F.compress
    concat, concatenate, constant, contiguous, conv = F.concat, F.concatenate, F.constant, F.contiguous, F.conv
    conv1d, conv2d, conv3d, conv_transpose = F.conv1d, F.conv2d, F.conv3d, F.conv_transpose
    conv_transpose1d, conv_transpose2d, conv_transpose3d = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
    copy_to, cos, cosh, cosine_similarity = F.copy_to, F.cos, F.cosh, F.cosine_similarity
    count_nonzero, cross_entropy, cumprod, cumsum = F.count_nonzero, F.cross_entropy, F.cumprod, F.cumsum
    dequantize_linear, detach, diagonal, diff, div = F.dequantize_linear, F.detach, F.diagonal, F.diff, F.div
    divide, dot, dropout, dynamic_quantize_linear = F.divide, F.dot, F.dropout, F.dynamic_quantize_linear
    einsum, elu, embedding, eq, erf, erfc, exp, exp2 = F.einsum, F.elu, F.embedding, F.eq, F.erf, F.erfc, F.exp, F.exp2
    expand, expand_as, expm1, eye, flatten, flip = F.expand, F.expand_as, F.expm1, F.eye, F.flatten, F.flip
    floor, floor_divide, fmod, full, full_like, gather = F.floor, F.floor_divide, F.fmod, F.full, F.full_like, F.gather
    ge, gelu, generator, getitem, glu, greater = F.ge, F.gelu, F.generator, F.getitem, F.glu, F.greater
    greater_equal, grid_sample, group_norm, gt = F.greater_equal, F.grid_sample, F.group_norm, F.gt
    hardsigmoid, hardswish, hardtanh, index, index_add = F.hardsigmoid, F.hardswish, F.hardtanh, F.index, F.index_add
    index_copy, index_put, index_select, instance_norm = F.index_copy, F.index_put, F.index_select, F.instance_norm
    interpolate, isfinite, isinf, isnan, l1_loss = F.interpolate, F.isfinite, F.isinf, F.isnan, F.l1_loss
    layer_norm, le, leaky_relu, lerp, less, less_equal = F.layer_norm, F.le, F.leaky_relu, F.lerp, F.less, F.less_equal
    linear, linspace, log, log10, log1p, log2 = F.linear, F.linspace, F.log, F.log10, F.log1p, F.log2
    log_softmax, logaddexp, logical_and, logical_not = F.log_softmax, F.logaddexp, F.logical_and, F.logical_not
    logical_or, logical_xor, logsigmoid, logsumexp, lt = F.logical_or, F.logical_xor, F.logsigmoid, F.logsumexp, F.lt
    masked_fill, masked_scatter, masked_select, matmul = F.masked_fill, F.masked_scatter, F.masked_select, F.matmul
    max, max_pool, max_pool1d, max_pool2d, max_pool3d = F.max, F.max_pool, F.max_pool1d, F.max_pool2d, F.max_pool3d
    maximum, mean, meshgrid, min, minimum, mish, mm = F.maximum, F.mean, F.meshgrid, F.min, F.minimum, F.mish, F.mm
    moveaxis, movedim, mse_loss, mul, multiply, mv = F.moveaxis, F.movedim, F.mse_loss, F.mul, F.multiply, F.mv
    nan_to_num, narrow, ne, neg, negative, nll_loss = F.nan_to_num, F.narrow, F.ne, F.neg, F.negative, F.nll_loss
    nms, nonzero, norm, normalize, not_equal, one_hot = F.nms, F.nonzero, F.norm, F.normalize, F.not_equal, F.one_hot
    ones, ones_like, outer, pad, permute = F.ones, F.ones_like, F.outer, F.pad, F.permute
    pixel_shuffle, pixel_unshuffle, positions, pow = F.pixel_shuffle, F.pixel_unshuffle, F.positions, F.pow
    prelu, prod, quantize_linear, rand, rand_like = F.prelu, F.prod, F.quantize_linear, F.rand, F.rand_like
    randn, randn_like, reciprocal, relu, relu6 = F.randn, F.randn_like, F.reciprocal, F.relu, F.relu6
    remainder, repeat, repeat_interleave, reshape = F.remainder, F.repeat, F.repeat_interleave, F.reshape
    reshape_as, rms_norm, roll, round, rsqrt = F.reshape_as, F.rms_norm, F.roll, F.round, F.rsqrt
    scaled_dot_product_attention, scatter, scatter_add = F.scaled_dot_product_attention, F.scatter, F.scatter_add
    scatter_reduce, searchsorted, segment_attention = F.scatter_reduce, F.searchsorted, F.segment_attention
    segment_ids, segment_positions, segment_reduce = F.segment_ids, F.segment_positions, F.segment_reduce
    select, selu, shape_of, sigmoid, sign, silu, sin = F.select, F.selu, F.shape_of, F.sigmoid, F.sign, F.silu, F.sin
    sinh, slice_axis, softmax, softplus, softsign = F.sinh, F.slice_axis, F.softmax, F.softplus, F.softsign
    sort, split, sqrt, square, squeeze, stack, std = F.sort, F.split, F.sqrt, F.square, F.squeeze, F.stack, F.std
    sub, subtract, sum, swapaxes, t, take_along_dim = F.sub, F.subtract, F.sum, F.swapaxes, F.t, F.take_along_dim
    tan, tanh, tile, to, topk, transpose, tril, triu = F.tan, F.tanh, F.tile, F.to, F.topk, F.transpose, F.tril, F.triu
    trunc, type_as, unbind, unflatten, unfold, unique = F.trunc, F.type_as, F.unbind, F.unflatten, F.unfold, F.unique
    unsqueeze, var, view, view_as, zeros, zeros_like = F.unsqueeze, F.var, F.view, F.view_as, F.zeros, F.zeros_like


for _name, _method in vars(TensorMethods).items():
    if _name not in vars(Tensor):
        setattr(Tensor, _name, _method)
