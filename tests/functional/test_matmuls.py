"""Matmuls and attention, against torch."""

import torch

import nox
from tests.functional.twins import table_tests

ATTENTION = "T.scaled_dot_product_attention"

CASES = [
    f"{ATTENTION}(x.double(), y.double(), y.double())",
    "x @ v, v @ v, v @ mat.T, mat @ mat.T, x @ y.transpose(1, 2), W(2, 3) @ x, x[:, None] @ y.transpose(1, 2)",
    "i @ j.transpose(1, 2), void @ W(3, 2), void.T @ void, x.to(torch.float64) @ v.to(torch.float64)",
    "T.matmul(image.transpose(1, 3), W(4, 5)), T.mm(mat.T, mat)",
    "T.bmm(x.transpose(1, 2), y), T.mv(mat, v), T.dot(v, v)",
    "T.linear(x.transpose(1, 2), W(5, 3), W(5)), T.linear(x, mat), T.outer(v, mat[:, 0])",
    "T.addmm(v, mat.T, mat, beta=0.5, alpha=2), T.addmm(v * inf, mat.T, mat, beta=0)",
    f"{ATTENTION}(image, image * 0.5, image + 1)",
    f"{ATTENTION}(image[:, :, :3], image, image, is_causal=True, scale=0.1)",
    f"{ATTENTION}(x, y, x, b[..., :1] & c[..., :1].transpose(1, 2)), {ATTENTION}(x, y, x, W(3, 3))",
    f"{ATTENTION}(image, image[:, :2], image[:, 2:], enable_gqa=True)",
]
REFUSALS = [
    ("x @ W(1, 2)", "cannot multiply"),
    ("x @ 2", "rank 1 or more"),
    ("b @ c", "takes numbers"),
    ("T.outer(mat, v)", "two vectors"),
    (f"{ATTENTION}(v, v, v)", "length, head_dim"),
]

TestMatmuls = table_tests(CASES, REFUSALS)


def test_float16_attention_scales_before_its_matmul_can_overflow():
    q = (torch.randn(1, 2, 5, 64, generator=torch.Generator().manual_seed(0)) * 60).half()
    with nox.Graph() as graph:
        x = nox.Tensor("x", q.shape, nox.DataType.FLOAT16)
        graph.add_output(nox.scaled_dot_product_attention(x, x, x))
    (found,) = nox.compile(graph, backend="reference")(q).values()
    torch.testing.assert_close(found, torch.nn.functional.scaled_dot_product_attention(q, q, q))
