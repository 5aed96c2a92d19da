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
    bernoulli, bincount, bitcast, bitwise_and = F.bernoulli, F.bincount, F.bitcast, F.bitwise_and
    bitwise_left_shift, bitwise_not, bitwise_or = F.bitwise_left_shift, F.bitwise_not, F.bitwise_or
    bitwise_right_shift, bitwise_xor, bmm = F.bitwise_right_shift, F.bitwise_xor, F.bmm
    broadcast_tensors, broadcast_to, bucketize, cast = F.broadcast_tensors, F.broadcast_to, F.bucketize, F.cast
    cat, cdist, ceil, celu, chunk, clamp, clamp_max = F.cat, F.cdist, F.ceil, F.celu, F.chunk, F.clamp, F.clamp_max
    clamp_min, clip, clone, compress, concat = F.clamp_min, F.clip, F.clone, F.compress, F.concat
    concatenate, constant, contiguous, conv, conv1d = F.concatenate, F.constant, F.contiguous, F.conv, F.conv1d
    conv2d, conv3d, conv_transpose, conv_transpose1d = F.conv2d, F.conv3d, F.conv_transpose, F.conv_transpose1d
    conv_transpose2d, conv_transpose3d, copy_to = F.conv_transpose2d, F.conv_transpose3d, F.copy_to
    copysign, cos, cosh, cosine_similarity = F.copysign, F.cos, F.cosh, F.cosine_similarity
    count_nonzero, cross_entropy, cummax, cummin = F.count_nonzero, F.cross_entropy, F.cummax, F.cummin
    cumprod, cumsum, dequantize_linear, detach = F.cumprod, F.cumsum, F.dequantize_linear, F.detach
    diagonal, diff, digamma, div, divide, dot = F.diagonal, F.diff, F.digamma, F.div, F.divide, F.dot
    dropout, dynamic_quantize_linear, einsum, elu = F.dropout, F.dynamic_quantize_linear, F.einsum, F.elu
    embedding, eq, erf, erfc, erfcx, erfinv, exp = F.embedding, F.eq, F.erf, F.erfc, F.erfcx, F.erfinv, F.exp
    exp2, expand, expand_as, expm1, eye, flatten = F.exp2, F.expand, F.expand_as, F.expm1, F.eye, F.flatten
    flip, floor, floor_divide, fmax, fmin, fmod = F.flip, F.floor, F.floor_divide, F.fmax, F.fmin, F.fmod
    frexp, full, full_like, gather, ge, gelu = F.frexp, F.full, F.full_like, F.gather, F.ge, F.gelu
    generator, getitem, glu, grad, greater = F.generator, F.getitem, F.glu, F.grad, F.greater
    greater_equal = F.greater_equal
    grid_sample, group_norm, gt, hardsigmoid, hardswish = F.grid_sample, F.group_norm, F.gt, F.hardsigmoid, F.hardswish
    hardtanh, histc, hypot, index, index_add = F.hardtanh, F.histc, F.hypot, F.index, F.index_add
    index_copy, index_put, index_select, instance_norm = F.index_copy, F.index_put, F.index_select, F.instance_norm
    interpolate, isfinite, isin, isinf, isnan = F.interpolate, F.isfinite, F.isin, F.isinf, F.isnan
    kthvalue, l1_loss, layer_norm, ldexp, le = F.kthvalue, F.l1_loss, F.layer_norm, F.ldexp, F.le
    leaky_relu, lerp, less, less_equal, lgamma, linear = F.leaky_relu, F.lerp, F.less, F.less_equal, F.lgamma, F.linear
    linspace, log, log10, log1p, log2, log_ndtr = F.linspace, F.log, F.log10, F.log1p, F.log2, F.log_ndtr
    log_softmax, logaddexp, logcumsumexp, logical_and = F.log_softmax, F.logaddexp, F.logcumsumexp, F.logical_and
    logical_not, logical_or, logical_xor, logsigmoid = F.logical_not, F.logical_or, F.logical_xor, F.logsigmoid
    logsumexp, lt, masked_fill, masked_scatter = F.logsumexp, F.lt, F.masked_fill, F.masked_scatter
    masked_select, matmul, max, max_pool, max_pool1d = F.masked_select, F.matmul, F.max, F.max_pool, F.max_pool1d
    max_pool2d, max_pool3d, maximum, mean, median = F.max_pool2d, F.max_pool3d, F.maximum, F.mean, F.median
    meshgrid, min, minimum, mish, mm, mode, moveaxis = F.meshgrid, F.min, F.minimum, F.mish, F.mm, F.mode, F.moveaxis
    movedim, mse_loss, mul, multinomial, multiply, mv = F.movedim, F.mse_loss, F.mul, F.multinomial, F.multiply, F.mv
    nan_to_num, nanmedian, nanquantile, narrow, ndtri = F.nan_to_num, F.nanmedian, F.nanquantile, F.narrow, F.ndtri
    ne, neg, negative, nextafter, nll_loss, nms = F.ne, F.neg, F.negative, F.nextafter, F.nll_loss, F.nms
    nonzero, nonzero_static, norm, normalize, not_equal = F.nonzero, F.nonzero_static, F.norm, F.normalize, F.not_equal
    one_hot, ones, ones_like, outer, pad, pdist = F.one_hot, F.ones, F.ones_like, F.outer, F.pad, F.pdist
    permute, pixel_shuffle, pixel_unshuffle, positions = F.permute, F.pixel_shuffle, F.pixel_unshuffle, F.positions
    pow, prelu, prod, quantile, quantize_linear, rand = F.pow, F.prelu, F.prod, F.quantile, F.quantize_linear, F.rand
    rand_like, randint, randn, randn_like, randperm = F.rand_like, F.randint, F.randn, F.randn_like, F.randperm
    reciprocal, relu, relu6, remainder, repeat = F.reciprocal, F.relu, F.relu6, F.remainder, F.repeat
    repeat_interleave, reshape, reshape_as, rms_norm = F.repeat_interleave, F.reshape, F.reshape_as, F.rms_norm
    roll, round, rsqrt, scaled_dot_product_attention = F.roll, F.round, F.rsqrt, F.scaled_dot_product_attention
    scatter, scatter_add, scatter_reduce, searchsorted = F.scatter, F.scatter_add, F.scatter_reduce, F.searchsorted
    segment_attention, segment_ids, segment_positions = F.segment_attention, F.segment_ids, F.segment_positions
    segment_reduce, select, selu, shape_of, sigmoid = F.segment_reduce, F.select, F.selu, F.shape_of, F.sigmoid
    sign, signbit, silu, sin, sinh, slice_axis = F.sign, F.signbit, F.silu, F.sin, F.sinh, F.slice_axis
    softmax, softplus, softsign, sort, split, sqrt = F.softmax, F.softplus, F.softsign, F.sort, F.split, F.sqrt
    square, squeeze, stack, std, sub, subtract, sum = F.square, F.squeeze, F.stack, F.std, F.sub, F.subtract, F.sum
    swapaxes, t, take_along_dim, tan, tanh, tile, to = F.swapaxes, F.t, F.take_along_dim, F.tan, F.tanh, F.tile, F.to
    topk, transpose, tril, triu, trunc, type_as = F.topk, F.transpose, F.tril, F.triu, F.trunc, F.type_as
    unbind, unflatten, unfold, unique = F.unbind, F.unflatten, F.unfold, F.unique
    unique_consecutive, unsqueeze, var, view, view_as = F.unique_consecutive, F.unsqueeze, F.var, F.view, F.view_as
    watch = F.watch
    zeros, zeros_like = F.zeros, F.zeros_like


for _name, _method in vars(TensorMethods).items():
    if _name not in vars(Tensor):
        setattr(Tensor, _name, _method)
