"""Ways to add to a draft, apart from control flow and state. A move may be invalid; the draft then takes it back."""

from tests.fuzz.moves import elementwise, placing, products, quantised, rows, segments
from tests.fuzz.moves.common import MOVES, mask

__all__ = ["MOVES", "elementwise", "mask", "placing", "products", "quantised", "rows", "segments"]
