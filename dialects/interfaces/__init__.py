"""What a pass may ask of any op, so that no generic pass has to name it.

A trait is a fact about a class of ops, and goes into its `traits_def`. An interface is a base
class whose methods the op defines, as in `xdsl.interfaces`.

    effects   may it be erased, merged with its like, moved or repeated?
    cost      how much work is it, and how does it read its operands?
    regions   which blocks does it run, and how do values flow through them?
    axes      along which axes can it be cut, and how does it take one more?
    algebra   is it linear, or of gradient zero?

An op that does not say is left where it is, or refused by name.
"""

from .algebra import Linear, ZeroGradient
from .axes import Axis, AxisMap, HasAxisMaps, later, position_in, same_axes
from .cost import Forwarding, HasCost, PerElement, Rearranging
from .effects import Collective, HasIdentity, can_erase, can_merge, has_trait, is_pure
from .regions import Body, Flow, HasRegionFlow, bodies_of

__all__ = [
    "Axis",
    "AxisMap",
    "Body",
    "Collective",
    "Flow",
    "Forwarding",
    "HasAxisMaps",
    "HasCost",
    "HasIdentity",
    "HasRegionFlow",
    "Linear",
    "PerElement",
    "Rearranging",
    "ZeroGradient",
    "bodies_of",
    "can_erase",
    "can_merge",
    "has_trait",
    "is_pure",
    "later",
    "position_in",
    "same_axes",
]
