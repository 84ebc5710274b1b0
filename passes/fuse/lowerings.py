"""The table of lowerings: how each op becomes part of a nest. The rules are in `rules/`.

An op is lowered in one of three ways.

- An *element rule* gives one element of the result from elements of the operands. `fuse` computes
  it inside the nests that use it, or stores it if that is cheaper.
- A *nest rule* gives whole nests, for an op that combines elements or writes in pieces.
- An op that is *kept* stays as it is, with its operands and results in memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator, Pure

from ...dialects import ten
from ...dialects.diagnostics import CompileError
from ...dialects.interfaces import HasCost, bodies_of, has_trait
from ...dialects.types import shape_of
from ..nests import Nest, Node

ElementRule = TypeVar("ElementRule", bound=Callable[..., Node])
NestRule = TypeVar("NestRule", bound=Callable[..., Sequence[Nest]])
Condition = Callable[[Any], bool]
Values = Callable[[Any], Iterable[SSAValue]]


class Lowering(NamedTuple):
    element: Callable[..., Node] | None = None
    nests: Callable[..., Sequence[Nest]] | None = None
    when: Condition | None = None
    """The ops of the class that it is for, if not all."""
    in_memory: Values = lambda op: ()
    """The tensors that its nests cannot compute, and must load."""
    permutes: bool = False
    """Whether its nests can write a result straight into its `output_permute`."""
    in_order: bool = False
    """Whether its points go one after another, so that costly operands may be better made apart."""

    @property
    def is_kept(self) -> bool:
        return self.element is None and self.nests is None


LOWERINGS: defaultdict[type[Operation], list[Lowering]] = defaultdict(list)
"""The first whose `when` holds applies. One without a `when` stands last."""
_KEPT = Lowering()


def element_rule(
    *op_types: type[Operation], when: Condition | None = None
) -> Callable[[ElementRule], ElementRule]:
    """Registers `rule(flow: Elements, op, element: Element)`, which gives that element's node."""

    def register(rule: ElementRule) -> ElementRule:
        _register(op_types, Lowering(element=rule, when=when))
        return rule

    return register


def nest_rule(
    *op_types: type[Operation],
    when: Condition | None = None,
    in_memory: Values = lambda op: (),
    in_order: bool = False,
    permutes: bool = False,
) -> Callable[[NestRule], NestRule]:
    """Registers `rule(b: NestBuilder, op)`, which gives the nests that store the op's results."""

    def register(rule: NestRule) -> NestRule:
        _register(op_types, Lowering(None, rule, when, in_memory, permutes, in_order))
        return rule

    return register


def keep(*op_types: type[Operation], when: Condition | None = None) -> None:
    """Registers ops that `fuse` leaves for a later pass. It still fuses inside their bodies."""
    _register(op_types, Lowering(when=when))


def _register(op_types: Iterable[type[Operation]], lowering: Lowering) -> None:
    for op_type in op_types:
        # A nest may be computed twice, or never, and `fuse` weighs that by the op's cost.
        if not lowering.is_kept and not (op_type.has_trait(Pure) and issubclass(op_type, HasCost)):
            raise TypeError(f"{op_type.name} must be Pure and implement HasCost to be lowered")
        known = LOWERINGS[op_type]
        if lowering.when is None and any(each.when is None for each in known):
            raise ValueError(f"{op_type.name} already has a lowering")
        known.append(lowering)
        known.sort(key=lambda each: each.when is None)


def _find(op: Operation) -> Lowering | None:
    for lowering in LOWERINGS.get(type(op), ()):
        if lowering.when is None or lowering.when(op):
            return lowering
    return _KEPT if has_trait(op, IsTerminator) else None


def has_lowering(op: Operation) -> bool:
    return _find(op) is not None


def lowering_of(op: Operation) -> Lowering:
    if (lowering := _find(op)) is None:
        hint = (
            "run autodiff first, write it with ten ops, or give it an element rule or a nest rule"
        )
        raise CompileError(op, f"'{op.name}' cannot be put into a kernel", hint=hint)
    return lowering


def output_permute(result: SSAValue) -> ten.PermuteOp | None:
    """A permute that keeps the rows of a result whole, such as one that joins heads.

    A lowering that `permutes` writes the result in that order, so that the next matmul reads a
    plain matrix. Results of a lower rank than the first are written as they are.
    """
    op = result.owner
    assert isinstance(op, Operation)
    last = len(shape_of(op.results[0])) - 1
    permutes = [use.operation for use in result.uses if isinstance(use.operation, ten.PermuteOp)]
    return permutes[0] if len(permutes) == 1 and permutes[0].order.data[-1] == last else None


def first_without_lowering(block: Block) -> Operation | None:
    """The first op that `fuse` would refuse, in `block` or in the bodies of its ops."""
    for op in block.ops:
        if not has_lowering(op):
            return op
        for body in bodies_of(op):
            if (found := first_without_lowering(body.block)) is not None:
                return found
    return None
