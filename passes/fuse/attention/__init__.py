"""The lowering of attention and its gradient to `kern`. Importing it registers the rule.

nest.py       the nest around `kern.attention` or `kern.attention_grad`
region.py     the score region as nodes
ceiling.py    an upper bound of a score that does not need the product
sparsity.py   the band, or the nests of the block mask, by which a strategy skips work
operands.py   the tensors that must be in memory
"""

from . import nest  # noqa: F401
