"""Side effects, in xDSL's model. An op with no `MemoryEffect` trait may do anything.

| trait | erased if unused | merged with its like | moved or repeated |
|---|---|---|---|
| `Pure` | yes | yes | yes |
| `Collective` | yes | yes | no |
| `HasIdentity` | yes | no | no |
| none | no | no | no |

An op with `RecursiveMemoryEffect` has the effects of all the ops inside it.
"""

from collections.abc import Set
from dataclasses import dataclass
from functools import cache

from xdsl.ir import Operation
from xdsl.traits import (
    EffectInstance,
    MemoryEffect,
    MemoryEffectKind,
    OpTrait,
    Pure,
    Resource,
    get_effects,
)


@dataclass(frozen=True)
class _OtherRanks(Resource):
    def name(self) -> str:
        return "<OtherRanks>"


_READS_OTHER_RANKS = EffectInstance(MemoryEffectKind.READ, resource=_OtherRanks())


class Collective(MemoryEffect):
    """All ranks run the op together. Each erases and merges alike, but plans its own memory."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        return {_READS_OTHER_RANKS}


class HasIdentity(MemoryEffect):
    """Two such ops stay two, whatever they compute: each may steer another gradient."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}


def has_trait(op: Operation, trait: type[OpTrait]) -> bool:
    """`op.has_trait(trait)`, remembered for each class: xDSL searches the traits each time."""
    return _class_has_trait(type(op), trait)


@cache
def _class_has_trait(op_type: type[Operation], trait: type[OpTrait]) -> bool:
    return op_type.has_trait(trait)


def _effects(op: Operation) -> Set[EffectInstance] | None:
    return frozenset() if has_trait(op, Pure) else get_effects(op)


def is_pure(op: Operation) -> bool:
    """Whether `op` may run at another time, or any number of times."""
    return (effects := _effects(op)) is not None and not effects


def can_merge(op: Operation) -> bool:
    """Whether `op` may be replaced by an earlier one with the same operands and properties."""
    return (effects := _effects(op)) is not None and effects <= {_READS_OTHER_RANKS}


def can_erase(op: Operation) -> bool:
    """Whether `op` may go if nothing uses its results."""
    harmless = MemoryEffectKind.READ, MemoryEffectKind.ALLOC
    return (effects := _effects(op)) is not None and all(each.kind in harmless for each in effects)
