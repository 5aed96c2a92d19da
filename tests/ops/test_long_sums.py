"""The reference back end is the tests' oracle, so its own long sums must keep their digits."""

import numpy as np

from nox.ops.linear import Matmul


def test_a_long_matmul_of_few_rows_does_not_round_once_for_each_term():
    weights, values = np.full((5, 2, 400_003), 1 / 400_003, np.float32), np.full((5, 400_003, 4), 3, np.float32)
    np.testing.assert_allclose(Matmul().evaluate(weights, values), 3, rtol=3e-5)
