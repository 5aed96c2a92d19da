"""Views, joins, splits and padding, against torch."""

from tests.api.factories.twins import table_tests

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
    "x.repeat(2, 1, n), v.repeat(z, 2), T.tile(x, (2,)), x.repeat_interleave(2), x.repeat_interleave(n, 1)",
    "mat.repeat_interleave(k, 0), v.repeat_interleave(two)",
    "x.narrow(2, 1, m - 1), x.narrow(1, -2, 1), x.narrow(1, two, 1)",
    "x.select(1, -1), x.select(2, m - 1), x.select(1, two)",
    ("x.slice_axis(2, -1, None, -2), x.slice_axis(0, 1)", "x.flip(2)[..., ::2], x[1:]"),
    "x.flip(0), x.flip((1, 2)), x.flip(0, 2), void.flip(0), x.roll(1), x.roll((n, -1), (2, 1)), void.roll(5, 0)",
    "line.unfold(2, 3, 2), image.unfold(1, 2, 1), line.unfold(-1, w, 1)",
    "T.cat([x, y]), T.cat((x, i, b), -1), T.concat([void, x[0, :, :1].T]), T.concatenate([v, W(2)]), T.cat([x])",
    "T.stack([x, y]), T.stack([v, v, v], -1), T.stack([two, two])",
    "*x.split(2, 1), *x.split([1, m - 1], -1), *image.chunk(3, 1), *image.chunk(2, -1), *x.unbind(1), *x[0]",
    "x[:, :0].chunk(2, 1)",
    "T.pad(x, (1, 2)), T.pad(i, (0, n, 2, 0), value=7)",
    "T.pad(image, (-1, 2, 1, -3), value=-inf), T.pad(void, (0, 0, 1, 1))",
    *(
        f"T.pad(image, (2, 3, 0, 4), '{mode}'), T.pad(line, (n, 0), '{mode}'), T.pad(x, (m - 1, n % 2), '{mode}')"
        for mode in ("reflect", "replicate", "circular")
    ),
    *(
        (f"T.pad(v, (11, 20), '{ours}')", f"np.pad(v.numpy(), (11, 20), '{theirs}')")
        for ours, theirs in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap"))
    ),
    "T.pad(line, (-1, 2), 'replicate'), T.pad(line, (2, -1), 'reflect')",
    "x.tril(), x.triu(1), i.tril(-1), b.triu(), mat.tril(n - 2), x.triu(two)",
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
    ("x.repeat(-1, 1, 1)", "negative"),
    ("x.repeat_interleave(k - 3, 0)", "negative"),
    ("x.repeat_interleave(-1, 0)", "negative"),
    ("x.narrow(1, 2, 2)", "cannot take 2 elements"),
    ("x.select(1, 3)", "out of range"),
    ("x.roll((1, 2, 3), (0, 1))", "expected 1 or 2 values"),
    ("x.unfold(1, 4, 1)", "does not fit"),
    ("T.cat([])", "nothing to concatenate"),
    ("T.cat([x, v])", "cannot concatenate"),
    ("T.cat([x, line], 1)", "differ on another axis"),
    ("x.split([1, 1], 1)", "do not add up"),
    ("x.split(2, 2)", "not fixed"),
    ("x.chunk(0)", "chunks is 0"),
    ("x.unbind(0)", "not fixed"),
    ("T.pad(x, (1,))", "pairs"),
    ("T.pad(x, (1, 1), 'mirror')", "mode is 'mirror'"),
    ("T.pad(x, (0, 0, -2, -2))", "crops more"),
    ("T.pad(x[..., :0], (1, 1), 'replicate')", "nothing to pad with"),
    ("T.pixel_shuffle(image, 3)", "cannot split an extent of 4"),
    ("v.tril()", "out of range"),
]

TestShaping = table_tests(CASES, REFUSALS)
