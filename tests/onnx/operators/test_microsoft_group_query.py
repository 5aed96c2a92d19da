import functools

import numpy as np
import pytest

import nox
from tests.onnx.operators import one_node
from tests.onnx.operators.one_node import Feed, fed, floats, ints, load, model_of, weights
from tests.onnx.support import onnx_runtime

check = functools.partial(one_node.check, domain="com.microsoft", opset=17)
HEADS = {"num_heads": 4, "kv_num_heads": 2}
CACHES = [floats("b", 2, "p", 16)] * 2
LENGTHS = [
    Feed(("b",), np.int32, lambda rng, shape, sizes: np.subtract(sizes["ends"], 1)),
    Feed((), np.int32, lambda rng, shape, sizes: max(sizes["ends"])),
]


@pytest.mark.parametrize("options", [{}, {"do_rotary": 1, "local_window_size": 3, "softcap": 2.0}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_attention_through_a_prompt_and_decoding(options, packed):
    # A first prompt, a later one, a step with a cache that grows, and one with room to spare and samples that differ.
    points = [
        {"b": 2, "s": 4, "p": 0, "ends": [4, 4]},
        {"b": 1, "s": 3, "p": 4, "ends": [7]},
        {"b": 2, "s": 1, "p": 4, "ends": [5, 5]},
        {"b": 2, "s": 1, "p": 8, "ends": [3, 6]},
    ]
    new = [floats("b", "s", 128), None, None] if packed else [floats("b", "s", width) for width in (64, 32, 32)]
    inputs = [*new, *CACHES, *LENGTHS, *(weights(2, 12, 8) if options else ())]
    check("GroupQueryAttention", inputs, points=points, outputs=3, **HEADS, **options)


def test_one_module_serves_shared_caches_given_positions_and_sinks():
    points = [
        {"b": 2, "s": 4, "n": 4, "p": 0, "ends": [4, 2]},  # the first prompt reads only the first of the positions
        {"b": 2, "s": 4, "n": 0, "p": 5, "ends": [4, 3]},
        {"b": 1, "s": 3, "n": 0, "p": 7, "ends": [7]},
        {"b": 2, "s": 1, "n": 0, "p": 8, "ends": [3, 6]},
        {"b": 2, "s": 1, "n": 1, "p": 5, "ends": [3, 6]},
    ]
    new = [floats("b", "s", 64), floats("b", "n", 32), floats("b", "n", 32)]
    inputs = [*new, *CACHES, *LENGTHS, *weights(2, 12, 8), ints("b", "s", high=7), None, weights(4)]
    check("GroupQueryAttention", inputs, points=points, outputs=3, do_rotary=1, **HEADS)


def random_node(rng):
    """The inputs and the attributes of a valid node, and how many of each sample's queries are no padding."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def values(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    phase = pick("first prompt", "later prompt", "decoding", "padded chunks")
    batch, length = 1 if phase == "later prompt" else pick(1, 3), 1 if phase == "decoding" else pick(2, 4)
    is_ragged = phase in ("first prompt", "padded chunks")
    counts = rng.integers(1, length + 1, batch) if is_ragged else np.full(batch, length)
    ends = counts + (0 if phase == "first prompt" else rng.integers(1, 5, batch))
    total = max(ends.max(), length)
    form = pick("apart", "packed", "apart" if phase == "padded chunks" else "shared")
    held = total + length if phase == "padded chunks" else pick(total, total + 3, total - length * (form != "shared"))
    added = 0 if form == "shared" else length
    new = [values(batch, length, 64), *values(2, batch, added, 32)]
    inputs = [np.concatenate(new, 2), None, None] if form == "packed" else new
    inputs += [*values(2, batch, 2, held, 16), np.int32(ends - 1), np.int32([total]), *values(2, 20, 8)]
    inputs += [pick(None, rng.integers(0, 10, (batch, length)))]
    inputs += [pick(None, values(pick(1, batch), pick(1, 4), length, total)), pick(None, None, values(4))]
    inputs += [None, None, None, None, np.int32(counts)] if phase == "padded chunks" else []
    masks = [{"local_window_size": size} for size in (-1, 0, 1, 3)] + [{"causal": int(phase == "padded chunks")}]
    options = {"do_rotary": pick(0, 1), "rotary_interleaved": pick(0, 1), "smooth_softmax": pick(-1, 0, 1)}
    return (
        inputs,
        {**HEADS, **options, **pick(*masks), "softcap": pick(0.0, 0.5), "scale": pick(0.0, 0.7)},
        counts,
        ends,
    )


def test_random_nodes_give_onnx_runtimes_results():
    for seed in range(60):
        inputs, attributes, counts, ends = random_node(np.random.default_rng(seed))
        specs = [None if x is None else fed(x, x.dtype) for x in inputs]
        model = model_of("GroupQueryAttention", specs, outputs=3, domain="com.microsoft", **attributes)
        feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
        ours = [x.numpy() for x in nox.compile(load(model), backend="reference").run(feeds).values()]
        for found, expected, sizes in zip(ours, onnx_runtime(model)(feeds), (counts, ends, ends), strict=True):
            assert found.shape == expected.shape, seed
            assert np.isfinite(found).all(), seed
            for x, y, n in zip(found, expected, sizes):  # ONNX Runtime's own kernels disagree about padding
                np.testing.assert_allclose(x[..., :n, :], y[..., :n, :], atol=1e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("backend", one_node.BACKENDS)
def test_lengths_that_do_not_fit_the_cache_fail_the_call(backend):
    new = [floats(1, 2, width) for width in (64, 32, 32)]
    inputs = [*new, *[floats(1, 2, 4, 16)] * 2, fed([0], np.int32), np.int32([6])]
    module = nox.compile(
        load(model_of("GroupQueryAttention", inputs, domain="com.microsoft", **HEADS)), backend=backend
    )
    feeds = [x.draw(np.random.default_rng(0), {}) for x in inputs[:5]]
    for last in (-1, 0, 6):
        with pytest.raises(nox.InputError, match="out of range"):
            module(*feeds, np.int32([last]))


@pytest.mark.parametrize("option", [{"sliding_window_cache": 1}, {"k_quant_type": "PER_TENSOR"}, {"sparsity": 2}])
def test_what_nox_does_not_have_is_refused(option):
    inputs = [floats(1, 1, 128), None, None, None, None, np.int32([0]), np.int32([1])]
    with pytest.raises(nox.UnsupportedError, match=next(iter(option))):
        load(model_of("GroupQueryAttention", inputs, domain="com.microsoft", **HEADS, **option))


@pytest.mark.parametrize("backend", one_node.BACKENDS)
def test_state_is_appended_to_in_place_and_still_takes_samples_that_differ(backend):
    inputs = [*(floats("b", "s", width) for width in (64, 32, 32)), *CACHES, *LENGTHS, *weights(2, 12, 8)]
    model = model_of("GroupQueryAttention", inputs, outputs=3, domain="com.microsoft", do_rotary=1, **HEADS)
    state = {"x3": model.graph.output[1].name, "x4": model.graph.output[2].name}
    module = nox.compile(nox.load_onnx(model, domain={"b": 2, "s": (1, 4), "p": (0, 7)}, state=state), backend=backend)
    rng, caches = np.random.default_rng(0), [np.zeros((2, 2, 0, 16), np.float32)] * 2
    # A prompt, a token, one that is taken back, one for samples that differ, and two in a full cache.
    for length, ends in [(4, [4, 4]), (1, [5, 5]), (1, [5, 5]), (1, [4, 6]), (1, [7, 7]), (1, [3, 3])]:
        sizes = {"b": 2, "s": length, "ends": ends}
        feeds = {f"x{i}": inputs[i].draw(rng, sizes) for i in (0, 1, 2, 5, 6)}
        expected, *caches = onnx_runtime(model)(feeds | dict(zip(state, caches)))
        np.testing.assert_allclose(next(iter(module.run(feeds).values())).numpy(), expected, atol=1e-5)
        for name, cache in zip(state, caches):
            for found, wanted, end in zip(module.state[name].numpy(), cache, ends):
                np.testing.assert_allclose(found[:, :end], wanted[:, :end], atol=1e-5)
    slots = module.compiled.executable.state_slots
    assert backend == "reference" or [slot.growing_axis for slot in slots] == [2, 2]
