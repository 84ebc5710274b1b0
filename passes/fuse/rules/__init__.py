"""The lowerings of the `ten` ops. Importing a module registers its rules."""

from ....dialects import ten
from ..lowerings import keep
from . import convolution, elementwise, expressions, indexing, movement, ragged, reductions, sorting  # noqa: F401

# `plan-memory` makes host ops of them.
keep(ten.ScanOp, ten.WhileOp, ten.SwitchOp, ten.UndefinedOp, ten.ExchangeOp)
keep(ten.AllGatherOp, ten.ReduceScatterOp)  # for `expand-shares`
keep(ten.AllReduceOp)  # for `bucket-exchanges`
keep(ten.ForeachOp)  # `fuse` makes its kernel last, when its operands are in memory
