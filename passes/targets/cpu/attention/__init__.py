"""The CPU's attention, blocked over the queries so that the score matrix is never stored.

strategy.py   the strategy `attention`: `choose`, `verify` and `lower`
blocking.py   its fields, and the layout of its scratch
lowering.py   the loops over one matrix of the batch
prefetch.py   software prefetches
tiles.py      the microkernel
"""

from .strategy import FlashAttention

__all__ = ["FlashAttention"]
