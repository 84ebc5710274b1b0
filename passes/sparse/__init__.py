"""Sparsity exploitation, as by SystemDS's outer-product template, with SDDMM and SpMM as results.

    sum(X * log(U @ V.T))   ->   sum(e) x[e] * log(sum(k) U[row[e], k] V[column[e], k])

Two rewrites meet in the middle. `zeros.py` carries the zeros of a sparse matrix forward, until a
sum or a product takes them in. `sinking.py` carries the demand for its entries backward, until it
reaches what is stored. Both work alike on a `ten.scatter` into zeros and on a `ten.gather`.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from ...dialects import sparse, ten
from ...dialects.interfaces import bodies_of
from ..editing import erase_dead, function_bodies
from .lowering import check_sizes, lower_block
from .sinking import gather_roots, sample_roots, sink
from .sums import distribute_sums
from .zeros import carry_zeros, ends_sparse

WHY_DENSE = "sparse.why_dense"
"""An attribute of an op whose whole result is made, although some user wants only entries."""


@dataclass(frozen=True)
class ExploitSparsity(ModulePass):
    """Does the work that a sparse matrix multiplies at its entries alone.

    With `gathers`, it also moves a gather into a product where that is less work, and the product
    of a scatter into that scatter. With `explain`, each op that stays dense says why.
    """

    name = "exploit-sparsity"
    gathers: bool = True
    explain: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in function_bodies(op):
            self.rewrite(block)

    def rewrite(self, block: Block) -> None:
        has_matrices = has_indexing = False
        for op in block.ops:
            has_matrices |= type(op) in (sparse.MatrixOp, sparse.SampleOp)
            has_indexing |= type(op) in (ten.GatherOp, ten.ScatterOp)
            if op.regions:
                for inner in _blocks_of(op):
                    self.rewrite(inner)
        is_indexed = self.gathers and has_indexing
        if not (has_matrices or is_indexed):
            return
        scatters = {op for op in block.ops if is_indexed and ends_sparse(op)}
        if not (has_matrices or scatters or gather_roots(block)):
            return
        erase_dead(block)
        if has_matrices:
            distribute_sums(block, may_be_differentiated=not isinstance(self, LowerSparse))
        carry_zeros(block, scatters)
        erase_dead(block)
        gathers = {op: x for op, x in gather_roots(block).items() if self.gathers or _looks_up(op)}
        reasons = sink(block, sample_roots(block) | gathers)
        erase_dead(block)
        for op, reason in reasons.items() if self.explain else ():
            op.attributes[WHY_DENSE] = StringAttr(reason)


@dataclass(frozen=True)
class LowerSparse(ExploitSparsity):
    """Exploits sparsity in what `autodiff` has added, and writes the `sparse` ops out in `ten`.

    It refuses to make a huge sparse matrix dense, unless the op has `dense`.
    """

    name = "lower-sparse"

    def rewrite(self, block: Block) -> None:
        super().rewrite(block)
        lower_block(block)
        check_sizes(block)


def _looks_up(gather: Operation) -> bool:
    """Whether it reads elements of a sparse matrix, which must not be made dense for that."""
    source = gather.operands[0].owner
    while isinstance(source, ten.PermuteOp):
        source = source.input.owner
    return isinstance(source, sparse.MatrixOp)


def _blocks_of(op: Operation) -> list[Block]:
    """Its blocks of tensor ops. A custom gradient rule is one, but is no body."""
    return [region.block for region in op.regions] if bodies_of(op) else []
