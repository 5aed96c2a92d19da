import functools

import numpy as np
import pytest

import nox
from tests.onnx.operators import one_node
from tests.onnx.operators.one_node import Feed, floats, ints, load, model_of, weights

POINTS = [{"b": 1, "s": 1, "p": 4, "2b": 2, "3b+2": 5}, {"b": 3, "s": 6, "p": 2, "2b": 6, "3b+2": 11}]
HIDDEN = floats("b", "s", 16)
check = functools.partial(one_node.check, points=POINTS, domain="com.microsoft", opset=17)


def flags(*shape):
    """The first key is always seen, since a score next to the penalty keeps few of its digits."""
    return Feed(shape, np.int32, lambda rng, shape, _: (rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0))


MASKS = {
    "none": None,
    "lengths": ints("b", low=1, high="s", dtype=np.int32),
    "ends and starts": Feed(("2b",), np.int32, lambda rng, shape, n: [n["s"]] * n["b"] + [n["s"] // 2] * n["b"]),
    "ends and offsets": ints("3b+2", low=1, high="s", dtype=np.int32),
    "keys": flags("b", "s"),
    "pairs": flags("b", "s", "s"),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_takes_each_form_of_mask(mask):
    check("Attention", [HIDDEN, weights(16, 24), weights(24), MASKS[mask]], num_heads=2)


def test_multi_head_attention_takes_a_mask_with_offsets():
    check("MultiHeadAttention", [HIDDEN, HIDDEN, HIDDEN, None, MASKS["ends and offsets"]], num_heads=2)


def test_attention_with_a_past_looks_only_back():
    inputs = [HIDDEN, weights(16, 24), weights(24), None, floats(2, "b", 2, "p", 4)]
    check("Attention", inputs, outputs=2, num_heads=2, unidirectional=1)


def test_attention_with_wider_values_and_a_bias_on_the_scores():
    inputs = [HIDDEN, weights(16, 28), weights(28), None, None, floats(1, 2, "s", "s")]
    check("Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.2)


def test_multi_head_attention_across_sequences():
    inputs = [HIDDEN, floats("b", "p", 16), floats("b", "p", 8), weights(40), flags("b", "p"), floats("b", 1, "s", "p")]
    check("MultiHeadAttention", inputs, num_heads=2)
    check("MultiHeadAttention", [HIDDEN, *[floats("b", 2, "p", 8)] * 2], num_heads=2)


def test_multi_head_attention_with_a_cache():
    inputs = [HIDDEN, HIDDEN, HIDDEN, weights(48), None, None, *[floats("b", 2, "p", 8)] * 2]
    check("MultiHeadAttention", inputs, outputs=3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("positions", [ints(1, high=3), ints("b", "s", high=9)], ids=["start", "each"])
@pytest.mark.parametrize("options", [{"interleaved": 1}, {"num_heads": 2, "rotary_embedding_dim": 4}], ids=str)
def test_rotary_embedding(positions, options):
    check("RotaryEmbedding", [HIDDEN, positions, *weights(2, 10, 2)], **options)


def test_the_last_query_of_a_unidirectional_attention_sees_every_key():
    points = [{"b": 1, "s": 3, "p": 5}, {"b": 2, "s": 1, "p": 4}, {"b": 2, "s": 3, "p": 2}]
    check("MultiHeadAttention", [HIDDEN, *[floats("b", "p", 16)] * 2], points=points, num_heads=2, unidirectional=1)


def test_rotary_embedding_reads_wide_tables_as_onnx_runtime_does():
    check("RotaryEmbedding", [HIDDEN, ints("b", "s", high=9), *weights(2, 10, 4)], num_heads=2, rotary_embedding_dim=4)


def test_a_negative_position_is_out_of_range():
    model = model_of(
        "RotaryEmbedding", [floats(1, 2, 4), ints(1, 2, high=0), *weights(2, 10, 2)], domain="com.microsoft"
    )
    with pytest.raises(nox.InputError, match="index -1"):
        nox.compile(load(model), backend="reference")(np.ones((1, 2, 4), np.float32), np.array([[0, -1]]))


def test_a_shared_buffer_is_refused():
    model = model_of(
        "Attention", [HIDDEN, weights(16, 24)], domain="com.microsoft", num_heads=2, past_present_share_buffer=1
    )
    with pytest.raises(nox.UnsupportedError, match="past_present_share_buffer"):
        load(model, POINTS)
