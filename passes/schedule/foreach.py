"""Replaces each call of a `kern.foreach` by calls of the scheduled launches that it needs."""

from __future__ import annotations

from itertools import islice, zip_longest

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects import kern, ten
from ...dialects.lean import all_ops
from ...dialects.target import Target
from ...dialects.types import tensor
from .. import editing
from ..nests import Buffer
from ..nests.foreach import Member, add_foreach, members_of
from ..targets.registry import backend_for


def schedule_foreach(module: ModuleOp, target: Target) -> None:
    ops = {op.sym_name.data: op for op in module.ops if isinstance(op, kern.ForeachOp)}
    ops = {name: op for name, op in ops.items() if not members_of(op)[0].nest.schedule}
    if not ops:
        return
    for op in ops.values():
        op.detach()
    calls = [op for op in all_ops(module) if isinstance(op, kern.CallOp) and op.kernel_name in ops]
    for call in calls:
        _replace(module, call, members_of(ops[call.kernel_name]), target)


def _replace(module: ModuleOp, call: kern.CallOp, members: list[Member], target: Target) -> None:
    operands, results = iter(call.operands), iter(call.results)
    held: dict[Buffer, list[SSAValue]] = {}
    wanted: dict[Buffer, list[SSAValue]] = {}
    for each in members:
        held |= {x: list(islice(operands, each.length_of(x))) for x in each.kernel.inputs}
        wanted |= {x: list(islice(results, each.length_of(x))) for x in each.kernel.outputs}
    total = sum(sum(each.sizes) for each in members)
    backend = backend_for(target.kind)
    columns = zip_longest(*(backend.choose_member(each, total, target) for each in members))
    for stages in (
        x for each in columns for x in backend.members_side_by_side([*filter(None, each)])
    ):
        outputs = {x: each.length_of(x) for each in stages for x in each.kernel.outputs}
        types = [
            [value.type for value in wanted[x]] if x in wanted else [tensor([x.count], x.dtype)]
            for x in outputs
        ]
        inputs = [value for each in stages for x in each.kernel.inputs for value in held[x]]
        stage = kern.CallOp(add_foreach(module, stages), inputs, [t for ts in types for t in ts])
        made = iter(ten.Builder(call).insert(stage).results)
        held |= {x: list(islice(made, length)) for x, length in outputs.items()}
    editing.replace(call, [value for buffer in wanted for value in held[buffer]])
