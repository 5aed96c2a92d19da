import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nox
from tests.onnx.operators.one_node import Feed, check, floats, ints, load, model_of, weights

POINTS = [{"b": 1, "q": 1, "k": 2, "p": 0}, {"b": 2, "q": 5, "k": 7, "p": 3}, {"b": 3, "q": 4, "k": 3, "p": 1}]
QKV = [floats("b", 4, "q", 8), floats("b", 2, "k", 8), floats("b", 2, "k", 6)]


def check_with_standard(op, inputs, points=POINTS, **options):
    """ONNX Runtime lacks the newest opsets."""
    evaluator = ReferenceEvaluator(model_of(op, inputs, **options))
    check(op, inputs, points, oracle=lambda *x: evaluator.run(None, dict(zip(evaluator.input_names, x))), **options)


def test_grouped_heads_with_a_cache():
    inputs = [floats("b", "q", 32), floats("b", "q", 16), floats("b", "q", 12), None, floats("b", 2, "k", 8), QKV[2]]
    check("Attention", inputs, POINTS, outputs=3, opset=23, q_num_heads=4, kv_num_heads=2, is_causal=1)


def test_a_float_mask_is_added_after_the_soft_cap():
    inputs = [*QKV, floats(4, "q", "k")]
    check_with_standard("Attention", inputs, opset=23, softcap=0.5, scale=0.7)


def test_a_query_that_sees_nothing_gives_zeros():
    mask = Feed(("b", 1, "q", "k"), bool, lambda rng, shape, _: rng.random(shape) < 0.25)
    check_with_standard("Attention", [*QKV, mask], opset=24, outputs=4, qk_matmul_output_mode=3)


def test_windows_follow_each_samples_length():
    inputs = [*QKV, None, None, None, ints("b", high="k")]
    check_with_standard("Attention", inputs, opset=25, left_window_size=1, right_window_size=2)


def test_a_short_mask_hides_the_other_keys():
    check_with_standard("Attention", [*QKV, floats("q", 2)], opset=24)


def test_heads_that_cannot_be_shared_are_refused():
    with pytest.raises(nox.ShapeError, match="2 key heads among 3"):
        load(model_of("Attention", [floats("b", 3, "q", 8), *QKV[1:]], opset=23), POINTS)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotation_of_part_of_each_head(interleaved):
    inputs = [floats("b", "q", 16), weights(10, 3), weights(11, 3)[:10], ints("b", "q", high=9)]
    check("RotaryEmbedding", inputs, POINTS, opset=23, num_heads=2, rotary_embedding_dim=6, interleaved=interleaved)


@pytest.mark.parametrize(("mode", "latest"), [("linear", 3), ("circular", 20)])
def test_each_sample_writes_at_its_own_place(mode, latest):
    inputs = [floats("b", 2, 8, 3), floats("b", 2, "q", 3), ints("b", high=latest)]
    check_with_standard("TensorScatter", inputs, opset=24, mode=mode)


def test_writing_past_the_end_of_a_cache_is_an_error():
    module = nox.compile(load(model_of("TensorScatter", [floats(1, 4, 1), floats(1, 2, 1), ints(1, high=3)], opset=24)))
    with pytest.raises(nox.InputError, match="out of range"):
        module(np.zeros((1, 4, 1), np.float32), np.ones((1, 2, 1), np.float32), np.array([3]))


def test_a_causal_conv_keeps_its_history_through_short_inputs():
    inputs = [floats("b", 3, "p"), weights(3, 1, 3), weights(3), floats("b", 3, 4)]
    check_with_standard("CausalConvWithState", inputs, opset=29, outputs=2, dilation=2, activation="silu")


@pytest.mark.parametrize(("queries", "values"), [(4, 0), (2, 4)])
def test_linear_attention_over_any_number_of_tokens(queries, values):
    heads = values or 2
    tokens = [floats("b", "p", width) for width in (queries * 3, 2 * 3, heads * 5, heads * 3, heads)]
    inputs, options = [*tokens[:3], floats("b", heads, 3, 5), *tokens[3:]], {"kv_num_heads": 2, "v_num_heads": values}
    check_with_standard("LinearAttention", inputs, opset=29, outputs=3, q_num_heads=queries, **options)
