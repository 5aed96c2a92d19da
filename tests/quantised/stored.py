"""The weights that `nox.quantize` stored, dequantised by torch, so that a quantised model has an exact oracle."""

import itertools

from nox.graph.freeze import freeze
from nox.ops.quantised import Dequantize


def dequantised(graph, weight):
    """What the graph holds in place of `weight`. It must be within half a step of it, as a root mean square."""
    forms = [
        (values.permute(axes), step.permute(axes))
        for values, step in _stored(graph)
        for axes in itertools.permutations(range(values.ndim))
        if values.permute(axes).shape == weight.shape
    ]
    values, step = min(forms, key=lambda form: float((form[0] - weight).norm()))
    assert 0 < (values - weight).norm() <= 0.5 * step.norm()
    return values.to(weight.dtype)


def _stored(graph):
    for node in freeze(graph).body.walk():
        if isinstance(node.op, Dequantize) and (values := node.inputs[0].constant) is not None:
            scale, zero = (_spread(each.constant, node.op.blocks, values.shape) for each in node.inputs[1:])
            yield (values.float() - zero) * scale, scale


def _spread(parameter, blocks, shape):
    for axis, (block, size) in enumerate(zip(blocks, shape)):
        if parameter.shape[axis] > 1:
            parameter = parameter.repeat_interleave(block, axis).narrow(axis, 0, size)
    return parameter.float().expand(shape)
