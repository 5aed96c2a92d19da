"""Ways to add to a draft, apart from control flow and state. A move may be invalid; the draft then takes it back."""

from tests.fuzz.moves import decoding, elementwise, matmuls, placing, quantised, rows, segments, trees
from tests.fuzz.moves.common import MOVES, mask

__all__ = ["MOVES", "decoding", "elementwise", "mask", "matmuls", "placing", "quantised", "rows", "segments", "trees"]
