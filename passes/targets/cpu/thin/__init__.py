"""Products of a few rows with a large matrix, as in decoding: GEMV, at the speed of memory.

strategy.py   the strategy `thin`: `choose`, `verify` and `lower`
blocking.py   its fields, and the layout of its scratch
lowering.py   the loops
either.py     the strategy `thin_or_product`, which picks by the rows of each call
"""

from .either import ThinOrMatmul
from .strategy import Thin

__all__ = ["Thin", "ThinOrMatmul"]
