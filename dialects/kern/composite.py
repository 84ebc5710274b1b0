"""The base of the `kern` ops that stand for a whole algorithm."""

from xdsl.irdl import opt_prop_def, prop_def, var_result_def

from ..base import Int, Op
from ..index_syntax import Axes


class Composite(Op):
    """An op in a nest that has a strategy of its own, and may have several results.

    `axes` are those of the nest that have a role in it. It runs for each point of the others.
    """

    axes = prop_def(Axes)
    flops = opt_prop_def(Int)
    outputs = var_result_def()
    PRINTS_OPERAND_TYPES = False
