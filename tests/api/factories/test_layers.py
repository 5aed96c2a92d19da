"""Products, activations, normalisations, attention and losses, against torch."""

from tests.api.factories.twins import table_tests

ACTIVATIONS = "celu elu hardsigmoid hardtanh leaky_relu logsigmoid relu relu6 selu sigmoid softplus"
GATED = "gelu hardswish mish silu softsign"
ATTENTION = "T.scaled_dot_product_attention"

CASES = [
    *(f"T.{name}(special), T.{name}(x * 4)" for name in ACTIVATIONS.split()),
    *(f"T.{name}(special[:8]), T.{name}(x * 4), T.{name}(x.to(torch.float16))" for name in GATED.split()),
    "T.gelu(x, approximate='tanh'), T.elu(x, 0.5), T.celu(x, 2.0), T.softplus(x, 3), T.leaky_relu(x, 0.2), T.relu(i)",
    "T.hardtanh(x, -0.5, 0.2), T.prelu(x, W(3)), T.prelu(x, W(1)), T.glu(image, 1), T.sigmoid(i)",
    "x @ v, v @ v, v @ mat.T, mat @ mat.T, x @ y.transpose(1, 2), W(2, 3) @ x, x[:, None] @ y.transpose(1, 2)",
    "i @ j.transpose(1, 2), void @ W(3, 2), void.T @ void, x.to(torch.float64) @ v.to(torch.float64)",
    "T.matmul(image.transpose(1, 3), W(4, 5)), T.mm(mat.T, mat)",
    "T.bmm(x.transpose(1, 2), y), T.mv(mat, v), T.dot(v, v)",
    "T.linear(x.transpose(1, 2), W(5, 3), W(5)), T.linear(x, mat), T.outer(v, mat[:, 0])",
    "T.addmm(v, mat.T, mat, beta=0.5, alpha=2), T.addmm(v * inf, mat.T, mat, beta=0)",
    "T.normalize(x), T.normalize(x, 1, -1), T.normalize(x * 0)",
    "T.cosine_similarity(x, y), T.cosine_similarity(x, v, 2)",
    "T.layer_norm(image, (h, w)), T.layer_norm(line, [w], line[0, 0], line[0, 1]), T.layer_norm(x, (3, m), eps=0.1)",
    "T.layer_norm((line * 300).to(torch.float16), [w]), T.rms_norm(x, [m], v, 1e-6), T.rms_norm(x, (3, m))",
    "T.group_norm(image, 2, W(4), W(4) + 1), T.group_norm(line, 4)",
    (
        "T.instance_norm(image, weight=W(4), bias=-W(4)), T.instance_norm(line)",
        "F.instance_norm(image, weight=W(4), bias=-W(4)), F.instance_norm(line)",
    ),
    "T.batch_norm(image, W(4), W(4).abs(), W(4) + 1, -W(4)), T.batch_norm(mat, v, v * v + 1, eps=0.5)",
    f"{ATTENTION}(image, image * 0.5, image + 1)",
    f"{ATTENTION}(image[:, :, :3], image, image, is_causal=True, scale=0.1)",
    f"{ATTENTION}(x, y, x, b[..., :1] & c[..., :1].transpose(1, 2)), {ATTENTION}(x, y, x, W(3, 3))",
    f"{ATTENTION}(image, image[:, :2], image[:, 2:], enable_gqa=True)",
    "T.mse_loss(x, y), T.mse_loss(x, y, reduction='none'), T.l1_loss(x, y, reduction='sum')",
    "T.cross_entropy(x[..., 0], k), T.cross_entropy(x, abs(i[:, 0]) % 3, W(3).abs(), ignore_index=1)",
    "T.nll_loss(x[..., 0], k, reduction='none'), T.nll_loss(x[0, :, 0], two), T.nll_loss(x[..., 0], k * 0 - 100)",
]
REFUSALS = [
    ("x @ W(1, 2)", "cannot multiply"),
    ("x @ 2", "rank 1 or more"),
    ("b @ c", "takes numbers"),
    ("T.outer(mat, v)", "two vectors"),
    ("T.gelu(x, 'fast')", "approximate is 'fast'"),
    ("T.glu(x, 1)", "do not add up"),
    ("T.layer_norm(x, [3])", "normalized_shape"),
    ("T.layer_norm(v, [m], mat)", "cannot broadcast"),
    ("T.group_norm(image, 3)", "3 groups do not divide 4"),
    ("T.group_norm(image, 0)", "num_groups is 0"),
    ("T.batch_norm(image, W(3), W(3))", "one value for each channel"),
    ("T.batch_norm(image, None, None)", "needs running_mean"),
    (f"{ATTENTION}(v, v, v)", "length, depth"),
    ("T.nll_loss(x[..., 0], k - 3)", "out of range"),
    ("T.mse_loss(x, y, reduction='max')", "reduction is 'max'"),
]

TestLayers = table_tests(CASES, REFUSALS)
