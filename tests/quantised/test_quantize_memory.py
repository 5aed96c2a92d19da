import sys
from functools import partial

import pytest

from bench.quantise_memory import mlp, peak
from bench.timing import in_fresh_process


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantising_makes_at_most_one_float_copy_of_a_weight():
    """The weight, its quantised values and that copy are 2.25 times its size. Each further copy would add 1."""
    assert in_fresh_process(peak, partial(mlp, 1, 4096), "static-int8") < 2.9
