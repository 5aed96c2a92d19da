import pytest
import torch

import nox
from tests.support import trace


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_arithmetic_on_the_counter_of_an_endless_loop_wraps_like_any_other(backend):
    def hashed(i):
        return i * 6364136223846793005 % 7

    def function(total):
        loop = nox.Loop(None)
        loop.init_inputs = [total]
        with loop.body() as body:
            body.add_output(body.inputs[0] + hashed(loop.iteration))
            loop.continue_if(loop.iteration < 5)
        return loop.outputs

    module = nox.compile(trace(function, ((), "int64")), backend=backend)
    assert module(0)["y0"] == hashed(torch.arange(6)).sum()
