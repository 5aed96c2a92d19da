"""The gradient of attention, which stores no scores."""

import pytest

from tests.autodiff.attention_cases import CASES


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_autograd(name, backend):
    module = CASES[name].check(backend=backend)
    assert backend == "reference" or "attention_gradient" in module.source
