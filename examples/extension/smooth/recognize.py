"""The pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from backlit.dialects import ten
from backlit.passes.editing import erase, replace

from .dialect import SoftplusOp


@dataclass(frozen=True)
class RecognizeSoftplus(ModulePass):
    """log1p(exp(x)) -> softplus(x), which does not overflow.

    With `shared`, also where something else uses the exponential.
    """

    name = "recognize-softplus"
    shared: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for log in [each for each in op.walk() if isinstance(each, ten.Log1pOp)]:
            exp = log.inputs[0].owner
            if isinstance(exp, ten.ExpOp) and (self.shared or exp.result.has_one_use()):
                replace(log, [ten.Builder(log).value(SoftplusOp(exp.inputs[0]))])
                if exp.result.first_use is None:
                    erase(exp)
