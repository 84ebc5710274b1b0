"""The CPU's direct convolution: a reduction over a sliding window, with channels in the lanes.

window.py    recognizes such a nest, and names the roles of its axes
strategy.py  the strategy `stencil`: its fields, `choose`, and `verify`
lowering.py  the outer loops, the prefetches and the epilogue
tile.py      the register tile, written out once for the inside and once for each edge
"""

from .strategy import Stencil

__all__ = ["Stencil"]
