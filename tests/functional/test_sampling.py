from tests.functional.twins import table_tests

CASES = [
    f"T.grid_sample(image, T.stack([x, y], -1), {mode!r}, {padding})"
    for mode in ("nearest", "bilinear", "bicubic")
    for padding in ("'zeros', True", "'border', False", "'reflection', True")
]
CASES += [
    "T.affine_grid(T.stack([x[..., 0], y[..., 1]], 1), (n, 1, h, w), True)",
    "T.grid_sample(volume, T.affine_grid(image[:, :3, 0, :4], (n, 1, 2, m, 3), False), align_corners=False)",
]
REFUSALS = [("T.grid_sample(image, T.stack([x, y, x], -1))", "the grid does not fit")]

TestSampling = table_tests(CASES, REFUSALS)
