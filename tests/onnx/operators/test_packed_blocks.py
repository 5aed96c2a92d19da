import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nox
from tests.onnx.operators.one_node import check, ints, load, model_of

BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
BYTES |= {"q2_k": 84, "q4_k": 144, "q5_k": 176, "q6_k": 210}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make some scales infinite
@pytest.mark.parametrize("name", BYTES)
def test_random_blocks_decode_as_the_standard_does(name):
    inputs = [ints(6 * BYTES[name], high=255, dtype=np.uint8)]
    options = {"opset": 29, "format": f"gguf:{name}", "shape": [3, 512 if name.endswith("k") else 64]}
    evaluator = ReferenceEvaluator(model_of("DequantizePacked", inputs, **options))
    check("DequantizePacked", inputs, oracle=lambda x: evaluator.run(None, {"x0": x}), **options)


@pytest.mark.parametrize(("name", "problem"), [("iq1_s", "not supported"), ("q4_0", "do not fit")])
def test_other_formats_and_wrong_sizes_are_refused(name, problem):
    inputs = [ints(50, high=255, dtype=np.uint8)]
    with pytest.raises(nox.NoxError, match=problem):
        load(model_of("DequantizePacked", inputs, opset=29, format=f"gguf:{name}", shape=[256]))
