"""CUDA's attention: flash attention with an online softmax, forward and backward.

strategy.py   the strategy `attention`: `choose`, `verify`, `grid` and `lower`
tiling.py     its fields, and whether they fit a block
lowering.py   builds a block's code, from the engines and the pipeline of `matmul/`
"""

from .strategy import FlashAttention

__all__ = ["FlashAttention"]
