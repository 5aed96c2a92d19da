"""Chooses the multiplications and additions that become one instruction, with one rounding.

That is more accurate, but no longer the same: `a * b - t` is not 0 where `t` is the rounded `a * b`, and `floor` can
land on the other side. So only two kinds are fused, both in float32. One is the step of a sum of products, whose
rounding already depends on the order of its terms. The other scales and shifts the result of such a sum.
"""

from __future__ import annotations

from collections import defaultdict

from nox.ir import scalar as K
from nox.ir.scalar import Scalar
from nox.ops.attention import Attention
from nox.ops.linear import Matmul
from nox.runtime.program import Launch

_CONTINUOUS = ("add", "sub", "mul", "neg", "abs", "min", "max", "where", "cast", "exp", "tanh", "erf")


def fused_sums(launch: Launch) -> dict[Scalar, K.Apply]:
    """The sums and differences to fuse, each with its product. All of these hold:

    - The product has no other user, and no other kernel can compute it again and round it otherwise.
    - The other term is no rounded copy of it: it is a constant or a weight, or in attention a bias or a mask.
    - Nothing in the kernel compares the sum, rounds it to an integer, or takes it to where a function has a pole.
    """
    kernel = launch.kernel
    roots = {store.value for store in kernel.stores}
    users: dict[Scalar, list[Scalar]] = defaultdict(list)
    private: set[Scalar] = set()  # they follow from a sum of products by way of nothing that is stored
    from_data: set[Scalar] = set()
    from_scores: set[Scalar] = set()
    for scalar in kernel.scalars:
        for operand in scalar.operands:
            users[operand].append(scalar)
        if scalar not in roots and (_is_sum_of_products(launch, scalar) or not private.isdisjoint(scalar.operands)):
            private.add(scalar)
        is_data = isinstance(scalar, K.Load) and launch.buffers[scalar.slot].kind != "weight"
        if is_data or isinstance(scalar, K.Hole) or not from_data.isdisjoint(scalar.operands):
            from_data.add(scalar)
        if (isinstance(scalar, K.Hole) and scalar.name == "score") or not from_scores.isdisjoint(scalar.operands):
            from_scores.add(scalar)

    sensitive: set[Scalar] = set()
    for scalar in reversed(kernel.scalars):
        if any(user in sensitive or not _is_continuous(user, scalar) for user in users[scalar]):
            sensitive.add(scalar)

    fused: dict[Scalar, K.Apply] = {}
    for scalar in kernel.scalars:
        if isinstance(scalar, K.Apply) and scalar.op in ("add", "sub") and scalar not in sensitive:
            for product, other in (scalar.args, scalar.args[::-1]):
                is_alone = users[product] == [scalar] and kernel.axes_of(product) == kernel.axes_of(scalar)
                is_unrelated = other not in (from_scores if product in from_scores else from_data)
                if K.is_product(product) and product in private and is_alone and is_unrelated:
                    fused[scalar] = product
    return fused


def _is_sum_of_products(launch: Launch, scalar: Scalar) -> bool:
    if isinstance(scalar, K.Hole):
        op = launch.kernel.template and launch.kernel.template.op
        is_repeated = isinstance(op, Attention) and op.keeps_statistics  # its gradient must round the scores alike
        return scalar.dtype.is_float and isinstance(op, Matmul | Attention) and not is_repeated
    return isinstance(scalar, K.Reduce) and scalar.op == "add" and K.is_product(scalar.body)


def _is_continuous(user: Scalar, operand: Scalar) -> bool:
    """Whether the last bit of the operand can change no more than the last bits of the user."""
    if not isinstance(user, K.Apply):
        return True
    return user.dtype.is_float and (user.op in _CONTINUOUS or (user.op == "div" and user.args[1] is not operand))
