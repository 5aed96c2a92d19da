"""Complex numbers as floats. The last axis holds the real part of each, and the imaginary one unless all are real."""

from __future__ import annotations

from collections.abc import Callable

from nox.functional.arithmetic import mul
from nox.functional.joining import stack
from nox.functional.shaping import broadcast_tensors
from nox.functional.support import value
from nox.graph.tensor import Tensor
from nox.ops.indexing import Concat


def paired(real: Tensor, imag: Tensor) -> Tensor:
    return stack(broadcast_tensors(real, imag), -1)


def parts_of(pairs: Tensor) -> tuple[Tensor, ...]:
    """Parts that were just paired are taken as they were, so that a row of complex operators fuses."""
    joined = value(pairs)
    if (concat := joined.made_by(Concat)) and concat.axis == pairs.ndim - 1 and len(joined.operands) == 2:
        return tuple(Tensor.of(part).squeeze(-1) for part in joined.operands)
    return pairs.unbind(-1)


def conjugate(pairs: Tensor) -> Tensor:
    real, imag = parts_of(pairs)
    return paired(real, -imag)


def times(a: Tensor, b: Tensor, product: Callable[[Tensor, Tensor], Tensor] = mul) -> Tensor:
    """`product` is how real tensors multiply: by element, as matrices, or in another way that is linear in each."""
    left, right = parts_of(a), parts_of(b)
    if len(left) == len(right) == 2:
        (p, q), (r, s) = left, right
        return paired(product(p, r) - product(q, s), product(p, s) + product(q, r))
    return stack([product(x, y) for x in left for y in right], -1)
