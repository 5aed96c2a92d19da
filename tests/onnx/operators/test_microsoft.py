import functools

import numpy as np
import pytest

import nox
from tests.onnx.operators import one_node
from tests.onnx.operators.one_node import floats, ints, load, model_of, weights

POINTS = [{"b": 1, "s": 1}, {"b": 3, "s": 7}]
HIDDEN = floats("b", "s", 8, low=-3, high=3)
check = functools.partial(one_node.check, points=POINTS, domain="com.microsoft", opset=17)


@pytest.mark.parametrize(
    ("op", "biased"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 0), ("FastGelu", 1), ("QuickGelu", 0)]
)
def test_the_forms_of_gelu(op, biased):
    check(op, [HIDDEN, weights(8)] if biased else [HIDDEN])


def test_fused_mat_mul_transposes_and_scales():
    check("FusedMatMul", [HIDDEN, HIDDEN], transB=1, alpha=0.25)
    check("FusedMatMul", [floats(4, "b", "s"), floats(4, "b", 5)], transA=1, transBatchA=1, transBatchB=1)


@pytest.mark.parametrize("options", [{"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.3}])
def test_fused_gemm(options):
    check("FusedGemm", [floats("s", 8), weights(5, 8), weights(5)], transB=1, **options)


@pytest.mark.parametrize("activation", ["Clip", "HardSigmoid"])
def test_fused_conv_adds_before_it_activates(activation):
    inputs = [floats("b", 2, "s", 4), weights(3, 2, 3, 3), weights(3), floats("b", 3, "s", 4)]
    check("FusedConv", inputs, pads=[1] * 4, activation=activation, activation_params=[0.1, 0.6])


def test_skip_normalisations_also_give_the_sum():
    scale, shift, bias = weights(3, 8)
    check("SkipLayerNormalization", [HIDDEN, HIDDEN, scale, shift, bias], outputs=[1, 0, 0, 1])
    check("SkipLayerNormalization", [HIDDEN, floats("s", 8), scale], epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", [HIDDEN, HIDDEN, scale, bias], outputs=[1, 0, 0, 1])


def test_simplified_normalisation_lives_in_the_default_domain():
    check("SimplifiedLayerNormalization", [HIDDEN, weights(8)], domain="")


@pytest.mark.parametrize("complete", [False, True])
def test_embeddings_are_summed_and_the_mask_is_counted(complete):
    tokens, flags, positions = (ints("b", "s", high=high, dtype=np.int32) for high in (19, 1, 9))
    inputs = [tokens, flags, weights(20, 8), weights(10, 8), weights(2, 8), *weights(2, 8), flags, positions]
    inputs = inputs if complete else [tokens, None, *inputs[2:4], None, *inputs[5:7]]
    check("EmbedLayerNormalization", inputs, outputs=2 + complete)


def test_an_unknown_activation_is_refused():
    model = model_of("FusedGemm", [floats(2, 8), weights(8, 5)], domain="com.microsoft", activation="Wobble")
    with pytest.raises(nox.UnsupportedError, match="Wobble"):
        load(model)


def test_an_attribute_that_nox_does_not_know_is_refused():
    with pytest.raises(nox.UnsupportedError, match=r"the attributes \['beta'\], but nox knows only \['alpha'\]"):
        load(model_of("QuickGelu", [floats(2)], domain="com.microsoft", beta=2.0))


def test_a_negative_token_is_out_of_range():
    inputs = [ints(1, 2, high=0, dtype=np.int32), None, weights(20, 8), weights(10, 8), None, *weights(2, 8)]
    module = nox.compile(load(model_of("EmbedLayerNormalization", inputs, domain="com.microsoft")), backend="reference")
    with pytest.raises(nox.InputError, match="index -1"):
        module(np.int32([[3, -1]]))
