"""The lowerings of the `ten` ops. Importing a module registers its rules."""

from ....dialects import ten
from ...nests import Nest
from ..attention import attention_nest
from ..lowerings import keep, nest_rule
from ..nest_builder import NestBuilder
from ..operands import source_of
from . import elementwise, expressions, indexing, movement, reductions  # noqa: F401

keep(ten.ScanOp, ten.ExchangeOp)  # `plan-memory` makes host ops of them
keep(ten.AllReduceOp)  # for `bucket-exchanges`
keep(ten.ForeachOp)  # `fuse` makes its kernel last, when its operands are in memory


@nest_rule(ten.AttentionOp, ten.AttentionGradOp, in_memory=lambda op: map(source_of, op.tensors))
def attention_nests(b: NestBuilder, op: ten.Attending) -> list[Nest]:
    return [attention_nest(b, op)]
