from tests.api.factories.twins import table_tests

CASES = [
    "T.interpolate(image, scale_factor=2)",
    "T.interpolate(image, (5, 7))",
    "T.interpolate(line, m)",
    "T.interpolate(image, (8, 1), mode='nearest-exact')",
    "T.interpolate(image, scale_factor=(1.7, 0.6), mode='bilinear')",
    "T.interpolate(image, scale_factor=1.7, mode='bilinear', recompute_scale_factor=True)",
    "T.interpolate(image, (1, 9), mode='bilinear', align_corners=True)",
    "T.interpolate(image, (w, h), mode='bicubic')",
    "T.interpolate(volume, (3, m, 7), mode='trilinear')",
    "T.interpolate(image, (4, m), mode='bilinear', antialias=True)",
    "T.interpolate(image, (m, 3), mode='bicubic', antialias=True)",
    "T.interpolate(image, 2, mode='area')",
    # In floats, 0.7 makes 62 of 90.
    "T.interpolate(T.ones(1, 1, 90), scale_factor=0.7), T.interpolate(T.ones(1, 1, 89 + n), scale_factor=0.7)",
    "T.interpolate(image.to(torch.float16), scale_factor=2, mode='bilinear')",
]
REFUSALS = [
    ("T.interpolate(image)", "either size or scale_factor"),
    ("T.interpolate(image, 3, mode='lanczos')", "lanczos"),
    ("T.interpolate(image, scale_factor=-1)", "positive"),
    ("T.interpolate(image, 3, mode='bilinear', align_corners=True, antialias=True)", "drop one"),
]

TestResampling = table_tests(CASES, REFUSALS)
