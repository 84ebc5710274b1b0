"""Norms and weighted sums of a batch of outer products, from their factors.

`vmap(grad)` makes G[t] = X[t]' D[t] for each example t. To clip and add those needs no G:

    sum(G[t] ** 2)      =  sum((X[t] X[t]') * (D[t] D[t]'))      Goodfellow's trick, or ghost norms
    sum(t) c[t] G[t]    =  sum(t) X[t]' (c[t] D[t])              one product

`terms.py` finds the factors of a G, and builds the right sides. `uses.py` finds the left sides.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from ...dialects import ten
from ...dialects.interfaces import bodies_of
from ..editing import function_bodies, replace
from ..simplify import simplify
from .terms import Terms
from .uses import Later, Uses


class FactorOuterProducts(ModulePass):
    """Takes the norms of per-example gradients, and their weighted sum, from their factors.

    It changes the order of sums, and applies only where the batch of products is then never made.
    """

    name = "factor-outer-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in function_bodies(op):
            if _rewrite(block):
                simplify(block)


def _rewrite(block: Block) -> bool:
    changed = False
    for op in list(block.ops):
        for body in bodies_of(op):
            changed |= _rewrite(body.block)
        if isinstance(op, ten.ContractOp | ten.ScatterOp | ten.AddOp) and op.parent is block:
            found = _sums_of(op)
            values = {user: later(ten.Builder(user)) for user, later in found.items()}
            for user, value in values.items():
                replace(user, [value])
            changed |= bool(found)
    return changed


def _sums_of(op: Operation) -> dict[Operation, Later]:
    if (terms := Terms.of(op.results[0])) is None:
        return {}
    return next(filter(None, (Uses(terms, axis).sums() for axis in terms.batch_axes)), {})
