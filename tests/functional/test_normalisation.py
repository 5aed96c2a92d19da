"""Normalisations, against torch."""

from tests.functional.twins import table_tests

CASES = [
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
]
REFUSALS = [
    ("T.layer_norm(x, [3])", "normalized_shape"),
    ("T.layer_norm(v, [m], mat)", "cannot broadcast"),
    ("T.group_norm(image, 3)", "3 groups do not divide 4"),
    ("T.group_norm(image, 0)", "num_groups is 0"),
    ("T.batch_norm(image, W(3), W(3))", "one value for each channel"),
    ("T.batch_norm(image, None, None)", "needs running_mean"),
]

TestNormalisation = table_tests(CASES, REFUSALS)
