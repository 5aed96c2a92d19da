"""Views, against torch."""

from tests.functional.twins import table_tests

CASES = [
    "x.reshape(-1), x.reshape(m, -1), x.reshape((3, n * m))",
    "x.view(n, -1, 1), void.reshape(-1), x.reshape(two * 0 + 3, -1)",
    ("x.reshape(T.shape_of(x).flip(0)), T.reshape(W(2, 3), -1)", "x.reshape(m, 3, n), W(2, 3).flatten()"),
    "x.flatten(), x.flatten(1), x.flatten(0, 1), two.flatten(), void.flatten(), image.unflatten(1, (2, -1))",
    "void[:, None].unflatten(2, (-1, 1)), x.view_as(y.transpose(0, 2)), x.reshape_as(y.flatten()), v.expand_as(x)",
    "x[:, :1].squeeze(1), x.squeeze(1), line[0, :1].squeeze(), x.unsqueeze(-1), two.unsqueeze(0)",
    ("x.unsqueeze((0, -1))", "x[None, ..., None]"),
    "x.permute(2, 0, 1), x.permute((0, -1, 1)), x.transpose(0, -1), x.swapaxes(0, 1), mat.T, mat.t(), v.t()",
    "image.movedim(1, -1), image.movedim((0, 1), (2, 0)), x.moveaxis(-1, 0)",
    "v.expand(n, -1), x[:, :1].expand(-1, z, -1)",
    "T.broadcast_to(two, (n, 2)), *T.broadcast_tensors(v, k[:, None], two)",
    "x.narrow(2, 1, m - 1), x.narrow(1, -2, 1), x.narrow(1, two, 1)",
    "x.select(1, -1), x.select(2, m - 1), x.select(1, two)",
    ("x.slice_axis(2, -1, None, -2), x.slice_axis(0, 1)", "x.flip(2)[..., ::2], x[1:]"),
    "x.flip(0), x.flip((1, 2)), x.flip(0, 2), void.flip(0), x.roll(1), x.roll((n, -1), (2, 1)), void.roll(5, 0)",
    "line.unfold(2, 3, 2), image.unfold(1, 2, 1), line.unfold(-1, w, 1)",
    "T.pixel_shuffle(image, 2), T.pixel_shuffle(image[0], 2), T.pixel_unshuffle(image[..., :4, :6], 2)",
    "mat.diagonal(), mat.diagonal(1), mat.diagonal(-2), image.diagonal(1, 3, 1), mat.diagonal(20)",
    "x.clone(), x.contiguous(), x.detach()",
]
REFUSALS = [
    ("x.reshape(5, -1)", "cannot reshape"),
    ("x.reshape(-1, -1)", "cannot reshape"),
    ("x.reshape(-2)", "cannot reshape"),
    ("x.flatten(2, 1)", "lies after"),
    ("x.unflatten(1, (2, -1))", "cannot split an extent of 3"),
    ("x.squeeze()", "name the axes"),
    ("x.squeeze(0)", "cannot squeeze axis 0"),
    ("x.unsqueeze(4)", "out of range"),
    ("x.permute(0, 0, 1)", "not an order"),
    ("x.t()", "takes a matrix"),
    ("x.movedim((0, 1), 0)", "twice"),
    ("x.expand(n, 4, m)", "cannot broadcast"),
    ("x.narrow(1, 2, 2)", "cannot take 2 elements"),
    ("x.select(1, 3)", "out of range"),
    ("x.unfold(1, 4, 1)", "does not fit"),
    ("T.pixel_shuffle(image, 3)", "cannot split an extent of 4"),
]

TestShaping = table_tests(CASES, REFUSALS)
