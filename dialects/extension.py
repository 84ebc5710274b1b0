"""The base class for ops that other packages add."""

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from .base import Op, listed
from .diagnostics import CompileError
from .ten import Builder, YieldOp


class ExtensionOp(Op):
    """An op that stays whole until it is differentiated, and is then written out in `ten`.

    It may implement the interfaces too. With a lowering of its own, it stays whole until `fuse`.
    """

    def expand(self, b: Builder, *operands: SSAValue) -> Sequence[SSAValue]:
        """Builds the op's results from `operands`, with `ten` ops alone."""
        raise NotImplementedError(f"'{self.name}' must define expand")

    def expanded(self, b: Builder, operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """`expand`, checked against the op's own result types."""
        results = self.expand(b, *operands)
        if (types := tuple(result.type for result in results)) != tuple(self.result_types):
            problem = (
                f"'{self.name}' gives {listed(self.result_types)}, but expands to {listed(types)}"
            )
            raise CompileError(self, problem)
        return results

    def expansion(self) -> Block:
        """A body that takes the op's operands, and yields its results."""
        b = Builder(Block(arg_types=self.operand_types), self.location)
        b.insert(YieldOp(*self.expanded(b, b.block.args)))
        return b.block
