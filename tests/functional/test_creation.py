"""The factories that make a tensor from nothing, against torch."""

from tests.functional.twins import table_tests

CASES = [
    "T.zeros(n, 2), T.ones((z, m), dtype=torch.int8), T.zeros(()), T.zeros(2, dtype=None), T.ones([m // 2])",
    "T.full((n, 2), 1.5), T.full((n,), 3), T.full((2,), True), T.full((2,), m), T.full((m,), 0.1, dtype=torch.float64)",
    "T.full((two, n), 7.0), T.full((n,), two), T.full((), n * m, dtype=torch.float16)",
    "T.zeros_like(x), T.ones_like(b), T.full_like(i, 3), T.full_like(x, 2, dtype=torch.uint8)",
    "T.arange(m), T.arange(1, m, 3), T.arange(m, -n, -2), T.arange(z), T.arange(5), T.arange(n, dtype=torch.float32)",
    "T.arange(0, 1, 0.25), T.arange(0.5, m), T.arange(0.0, m), T.arange(two.clamp(0, 9)), T.arange(0, 9, two)",
    "T.arange(3.5, dtype=torch.long), T.arange(0, 7, 1.5, dtype=torch.long), T.arange(-0.9, 4.1, 2, dtype=torch.int32)",
    ("T.arange(0, m, 2**63 - 1)", "T.arange(1)"),
    ("T.arange(m, n)", "torch.arange(m, max(m, n))"),
    ("T.arange(T.full((), m, 'int32')), T.arange(T.full((), m, 'float32'))", "T.arange(m).int(), T.arange(m).float()"),
    "T.linspace(0, 1, m), T.linspace(-3, 5, n), T.linspace(0, m, 4, dtype=torch.float64), T.linspace(0, 1, z)",
    "T.linspace(4.5, -3.5, 50, dtype=torch.int64)",
    # The last bit decides which frames such numbers pick.
    "T.cat([T.linspace(0, 2, 15), T.linspace(0, 94, 21 + m)]).to(torch.int64)",
    "T.cat([T.linspace(0, 50, 23, dtype=torch.int64), T.linspace(0, 62, 31, dtype=torch.int64)])",
    "T.linspace(-7.7, 300, 97, dtype=torch.bfloat16).to(torch.float64)",
    "T.meshgrid(v, mat[:, 0], indexing='ij')",
    "T.meshgrid([v, mat[:, 0], special], indexing='xy')",
    "T.eye(n), T.eye(n, m), T.eye(3, dtype=torch.bool)",
    ("T.constant([[1, 2]]), T.constant(0.5), T.constant(W(2), 'float64')", "T.tensor([[1, 2]]), 0.5, W(2).double()"),
    ("T.positions((n, m), 0), T.positions([n], -1)", "T.arange(n)[:, None].expand(n, m), T.arange(n)"),
    ("T.shape_of(x), T.shape_of(two)", "T.tensor(x.shape), T.zeros(0, dtype=torch.int64)"),
    ("T.copy_to(x, 'cpu'), T.to(x, 'cpu', 'float16')", "x, x.half()"),
]
REFUSALS = [
    ("T.zeros(-1)", "negative"),
    ("T.zeros(n - m)", "negative"),
    ("T.zeros(1.5)", "1.5"),
    ("T.full((2,), x)", "cannot reshape"),
    ("T.full((2,), 300, 'uint8')", "300 does not fit uint8"),
    ("T.full((2,), n * 100, 'uint8')", "400 does not fit uint8"),
    ("T.arange(0, 5, 0)", "step of a range is 0"),
    ("T.arange(0.5, inf)", "never ends"),
    ("T.positions((n, m), 2)", "axis 2 is out of range"),
    ("T.meshgrid(v, v, indexing='ji')", "indexing is 'ji'"),
    ("T.copy_to(x, 'tpu')", "tpu"),
    ("T.constant('text')", "cannot use"),
]

TestCreation = table_tests(CASES, REFUSALS)
