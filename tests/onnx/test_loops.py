import numpy as np
import pytest

import nox
from tests.onnx.support import assert_matches_onnxruntime, assert_same, compiled, floats, parse, results

DOMAIN = {"n": (0, 6)}


def over_rows(body, carries="float[] h", nexts="float[] h2", starts="h0", outputs="y", after=""):
    """A Loop with an iteration for each row of `x`, which the body sees as `row`."""
    names = ", ".join(f"float[] {name}" for name in outputs.split(", ")) if not after else "float[] y"
    return parse(f"""
        g (float[n, 3] x, float[3] h0) => ({names})
          <bool yes = {{1}}, int64 first = {{0}}, int64[1] zero = {{0}}, int64[1] one = {{1}}, float limit = {{0.5}}> {{
            shape = Shape(x)  count = Gather(shape, first)  empty = SequenceEmpty()
            {outputs} = Loop(count, yes, {starts}) <body = b (int64 i, bool go, {carries}) => (bool more, {nexts}) {{
                row = Gather(x, i)  {body}  {"" if "more =" in body else "more = Identity(go)"} }}>
            {after}
        }}""")


def check(model, target, lengths=(0, 1, 2, 5, 6), **options):
    module = compiled(model, target, domain=DOMAIN, **options)
    for n in lengths:
        assert_matches_onnxruntime(model, module, x=floats(n, 3), h0=floats(3))
    return module


def test_a_loop_of_no_iterations_returns_a_copy_of_its_input(target):
    module, h0 = check(over_rows("s = Add(h, row)  h2 = Tanh(s)"), target), floats(3)
    (y,) = results(module, x=floats(0, 3), h0=h0)
    assert not np.shares_memory(y, h0)


def test_carries_swap_simultaneously(target):
    body = "p2 = Add(q, row)  q2 = Identity(p)"
    check(over_rows(body, "float[] p, float[] q", "float[] p2, float[] q2", "h0, h0", "y, z"), target)


def test_scan_outputs_have_one_row_for_each_iteration_made(target):
    body = (
        "h2 = Add(h, row)  out = Neg(h)  top = ReduceMin<keepdims=0>(row)  low = Neg(top)  more = Greater(low, limit)"
    )
    model = over_rows(body, nexts="float[] h2, float[] out", outputs="y, all")
    module = check(model, target, lengths=(1, 2, 3, 4, 5, 6))
    assert module(x=floats(0, 3), h0=floats(3))["all"].shape == (0, 3)


def test_a_scan_output_need_not_provably_keep_its_shape(target):
    """The extents follow from a carry that is broadcast, from the counter, and from an offset that is data."""
    model = parse("""g (float[a] h0, float[n, b] x, int64 iterations, int64[1] from)
      => (float[] p, float[] q, float[] r)
      <bool yes = {1}, int64[1] zero = {0}, int64[1] one = {1}> {
        h, to, p, q, r = Loop(iterations, yes, h0, from) <body = b (int64 i, bool go, float[] v, int64[1] at)
          => (bool more, float[] v2, int64[1] at2, float[] sum, float[] counted, float[] offset) {
            more = Identity(go)  row = Gather(x, i)  v2 = Add(v, row)  sum = Neg(v2)
            start = Unsqueeze(i, zero)  end = Add(start, one)  counted = Slice(x, start, end)
            at2 = Add(at, one)  offset = Slice(x, at, at2) }> }""")
    module = compiled(model, target, domain={"a": (1, 4), "b": (1, 4), "n": (1, 5)}, max_data_dim=5)
    for a, n, b, iterations, offset in [(3, 4, 3, 4, 0), (1, 5, 4, 3, 2), (2, 1, 1, 1, 0), (2, 2, 2, 2, 3)]:
        assert_matches_onnxruntime(
            model, module, h0=floats(a), x=floats(n, b), iterations=iterations, **{"from": [offset]}
        )
    feeds = {"h0": floats(2), "x": floats(3, 2), "from": np.array([2])}
    assert [len(stack) for stack in results(module, **feeds, iterations=0)] == [0, 0, 0]
    with pytest.raises(nox.ShapeError, match="one shape in all iterations, but its axis 0 changes"):
        module(**feeds, iterations=2)


def test_a_scan_output_that_grows_is_refused_in_the_call():
    model = over_rows("h2 = Concat<axis=0>(h, row)  out = Neg(h2)", nexts="float[] h2, float[] out", outputs="y, all")
    module = check(model, None, lengths=[1])
    with pytest.raises(nox.ShapeError, match=r"one shape in all iterations: found \[9\], expected \[6\]"):
        module(x=floats(2, 3), h0=floats(3))


def test_a_growing_carry_is_bounded_by_its_iterations(target):
    model = over_rows("h2 = Concat<axis=0>(h, row)")
    check(model, target)
    assert nox.load_onnx(model, domain=DOMAIN).outputs["y"].max_size == (3 + 6 * 3) * 4


def test_a_shrinking_carry_needs_no_bound(target):
    check(over_rows("end = Constant<value_ints=[99]>()  h2 = Slice(h, one, end)"), target)


def test_growing_carries_may_swap(target):
    body = "p2 = Concat<axis=0>(q, row)  q2 = Identity(p)"
    check(over_rows(body, "float[] p, float[] q", "float[] p2, float[] q2", "h0, h0", "y, z"), target)


def test_a_carry_that_doubles_is_bounded_by_max_data_dim(target):
    model = over_rows("h2 = Concat<axis=0>(h, h)")
    with pytest.raises(nox.DomainError, match="max_data_dim"):
        nox.load_onnx(model, domain=DOMAIN)
    module = check(model, target, lengths=(0, 1, 4), max_data_dim=48)
    with pytest.raises(nox.DomainError, match=r"reaches 96.*48"):
        module(x=floats(5, 3), h0=floats(3))


def test_a_carry_must_keep_its_type():
    with pytest.raises(nox.ModelError, match="carry 0 enters the body as float32 but leaves it as int64"):
        nox.load_onnx(over_rows("h2 = Cast<to=7>(h)"), domain=DOMAIN)


def test_a_carry_may_change_its_rank_only_in_a_loop_of_fixed_length():
    model = over_rows("s = Add(h, row)  h2 = Unsqueeze(s, zero)")
    assert_matches_onnxruntime(model, compiled(model, domain={"n": 2}), x=floats(2, 3), h0=floats(3))
    with pytest.raises(nox.UnsupportedError, match="enters as a tensor of rank 1 but leaves as a tensor of rank 2"):
        nox.load_onnx(model, domain=DOMAIN)


WHILE = """g (float x, int64 most) => (float y, float[] seen) <float two = {{2}}, float end = {{100}}> {{
    start = Less(x, end)
    y, seen = Loop({}, x) <body = b (int64 i, bool go, float v) => (bool more, float v2, float out) {{
        v2 = Mul(v, two)  more = Less(v2, end)  out = Identity(v) }}> }}"""


@pytest.mark.parametrize("limits", ["most, start", '"", start'])
def test_a_while_loop_ends_by_data(target, limits):
    model = parse(WHILE.format(limits))
    module = compiled(model, target, max_data_dim=10)
    for x, most in [(1, 3), (1, 50), (60, 50), (200, 50)]:
        assert_matches_onnxruntime(model, module, x=np.float32(x), most=most)
    with pytest.raises(nox.DomainError, match="more than 10"):
        module(x=np.float32(0), most=50)


def test_a_loop_with_no_condition_makes_all_its_iterations(target):
    module = compiled(parse(WHILE.format('most, ""')), target, max_data_dim=10)
    assert_same(results(module, x=np.float32(60), most=3), [480, [60, 120, 240]])
    assert_same(results(module, x=np.float32(60), most=-1), [60, []])


def test_loops_and_branches_nest(target):
    body = """h2 = Loop(i, yes, h) <body = c (int64 j, bool on, float[] u) => (bool again, float[] u2) {
        again = Identity(on)  top = ReduceMax<keepdims=0>(u)  big = Greater(top, limit)
        u2 = If(big) <then_branch = t () => (float[] a) { a = Sub(u, row) },
                      else_branch = e () => (float[] d) { old = Gather(x, j)  d = Add(u, old) }> }>"""
    check(over_rows(body), target)


SEQUENCE = {"carries": "seq(float[]) s", "nexts": "seq(float[]) s2", "starts": "empty", "outputs": "all"}


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_sequence_can_be_appended_to_in_a_loop(target, new_axis):
    after = f"y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(all)"
    check(over_rows("s2 = SequenceInsert(s, row)", **SEQUENCE, after=after), target, lengths=(1, 2, 6))


def test_a_sequence_can_be_read_while_it_grows(target):
    body = (
        "s1 = SequenceInsert(s, row, first)  old = SequenceAt(s1, i)  sum = Add(old, row)  s2 = SequenceInsert(s1, sum)"
    )
    after = "less = SequenceErase(all, first)  y = ConcatFromSequence<axis=0, new_axis=1>(less)"
    check(over_rows(body, **SEQUENCE, after=after), target, lengths=(1, 2, 6))


def test_a_sequence_can_be_appended_to_by_a_condition(target):
    body = """top = ReduceMax<keepdims=0>(row)  big = Greater(top, limit)
        s2 = If(big) <then_branch = t () => (seq(float[]) a) { a = SequenceInsert(s, row) },
                      else_branch = e () => (seq(float[]) d) { d = Identity(s) }>"""
    after = "more_rows = SequenceInsert(all, h0)  y = ConcatFromSequence<axis=0>(more_rows)"
    check(over_rows(body, **SEQUENCE, after=after), target)


def test_a_loop_may_append_elements_of_different_lengths(target):
    body = "end = Unsqueeze(i, zero)  part = Slice(row, zero, end)  s2 = SequenceInsert(s, part)"
    model = over_rows(body, **SEQUENCE, after="y = ConcatFromSequence<axis=0>(all)")
    check(model, target, lengths=(1, 2, 6))
    assert_matches_onnxruntime(model, compiled(model, target, domain={"n": 4}), x=floats(4, 3), h0=floats(3))


def test_scan_walks_any_axis_in_either_direction(target):
    model = parse("""g (float[2] h0, float[2, n] a, float[n, 2] b) => (float[] h, float[] p, float[] q) {
        h, p, q = Scan(h0, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = s (float[2] v, float[2] u, float[2] w) => (float[2] v2, float[2] o1, float[2] o2) {
                m = Mul(v, u)  v2 = Add(m, w)  o1 = Identity(v2)  o2 = Sub(u, v) }> }""")
    module = compiled(model, target, domain=DOMAIN)
    for n in (1, 4):
        assert_matches_onnxruntime(model, module, h0=floats(2), a=floats(2, n), b=floats(n, 2))


def test_scan_of_opset_8_stops_each_sample_at_its_length(target):
    model = parse(
        """g (int64[m] lengths, float[m, 2] h0, float[m, n, 2] a, float[m, n, 2] b) => (float[] h, float[] p) {
        h, p = Scan(lengths, h0, a, b) <num_scan_inputs = 2, directions = [0, 1],
            body = s (float[2] v, float[2] u, float[2] w) => (float[2] v2, float[2] o) {
                t = Mul(v, u)  v2 = Add(t, w)  o = Neg(v2) }> }""",
        opset=8,
    )
    module = compiled(model, target, domain={"m": (1, 3), "n": (1, 4)})
    feeds = {"h0": floats(3, 2), "a": floats(3, 4, 2), "b": floats(3, 4, 2) + 1}
    assert_matches_onnxruntime(model, module, lengths=[4, 1, 3], **feeds)
    with pytest.raises(nox.InputError, match="sequence_lens has 5"):
        module(lengths=np.array([4, 5, 3]), **feeds)


def test_random_numbers_differ_from_iteration_to_iteration():
    body = "h2 = Identity(h)  out = RandomUniformLike<seed=1.0>(row)"
    module = compiled(over_rows(body, nexts="float[] h2, float[] out", outputs="y, all"), domain=DOMAIN)
    assert len(np.unique(module(x=floats(4, 3), h0=floats(3))["all"])) == 12


def test_a_loop_that_draws_numbers_is_built_after_an_attempt_to_unroll_it(target):
    body = """noise = RandomUniformLike<seed=1.0>(row)  end = Unsqueeze(i, zero)  part = Slice(noise, zero, end)
        s2 = SequenceInsert(s, part)  top = ReduceMax<keepdims=0>(row)  more = Less(top, limit)"""
    model = over_rows(body, **SEQUENCE, after="y = ConcatFromSequence<axis=0>(all)")
    x = np.zeros((4, 3), np.float32)
    fixed, varying = (compiled(model, target, domain=domain)(x=x, h0=x[0])["y"] for domain in ({"n": 4}, DOMAIN))
    assert len(np.unique(fixed)) == 0 + 1 + 2 + 3
    assert_same(fixed, varying)
