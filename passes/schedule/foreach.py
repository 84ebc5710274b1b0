"""The rules for `kern.foreach`. Rows are cut into pieces of `chunk` elements, which tasks share.

A piece that is a whole row goes through all its passes at once, while it is in the cache. Rows in
several pieces take one launch for each pass. Each piece leaves its part of a reduction in scratch
memory, and in the next launch each piece of that row adds the parts up again, in one order:

    r = sum(f(x[i]) over i)          partial[piece] = sum(f(x[i]) over the i of the piece)
    y[i] = g(x[i], r)          ->    y[i] = g(x[i], sum(partial[piece] over the row's pieces))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects import kern, ten
from ...dialects.index import Var
from ...dialects.kern_foreach import PIECE
from ...dialects.target import Target
from ...dialects.types import tensor
from .. import editing
from ..nests import Buffer, Dataflow, Nest, Node, Reduce, Store, ancestors
from ..nests.foreach import Member, Walk, add_foreach, members_of
from ..rounding import ceil_div, power_at_least
from . import cpu_sizes, cuda_sizes

CHUNKS = {"cpu": (1 << 13, 1 << 16), "cuda": (1 << 11, 1 << 14)}
"""The least and the most elements of a piece."""
MAX_PIECES = 4096
"""Of one row, all of whose partial results each of its pieces reads."""
TASKS_PER_THREAD = 16
BLOCKS_PER_MULTIPROCESSOR = 8


def schedule_foreach(module: ModuleOp, target: Target) -> None:
    ops = {op.sym_name.data: op for op in module.ops if isinstance(op, kern.ForeachOp)}
    ops = {name: op for name, op in ops.items() if not members_of(op)[0].nest.schedule}
    if not ops:
        return
    for op in ops.values():
        op.detach()
    calls = [op for op in module.walk() if isinstance(op, kern.CallOp) and op.kernel_name in ops]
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
    for column in zip_longest(*(_stages(each, total, target) for each in members)):
        stages: list[Member] = list(filter(None, column))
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


def _stages(member: Member, total: int, target: Target) -> list[Member]:
    """What a member does in each launch. `total` counts the elements of all members."""
    longest, (least, most) = max(member.sizes), CHUNKS[target.kind]
    workers = target.threads * (BLOCKS_PER_MULTIPROCESSOR if target.is_cuda else TASKS_PER_THREAD)
    chunk = min(max(power_at_least(total // workers), least), most)
    if not member.nest.foldings:
        return [_scheduled(member, chunk, total, target)]
    chunk = max(chunk, power_at_least(longest // MAX_PIECES))
    keeps_all_busy = target.threads == 1 or 2 * longest * target.threads <= total
    if longest <= chunk or (keeps_all_busy and not target.is_cuda):
        return [_scheduled(member, max(longest, chunk), total, target)]
    return [_scheduled(each, chunk, total, target) for each in _by_pass(member, chunk)]


def _pieces(sizes: Sequence[int], chunk: int) -> int:
    return sum(ceil_div(size, chunk) for size in sizes)


def _by_pass(member: Member, chunk: int) -> list[Member]:
    piece, element = Var(PIECE, _pieces(member.sizes, chunk)), member.element
    walks = list(member.walks)
    if any(member.depths[store] == len(walks) for store in member.row_stores):
        walks.append(Walk())
    flow, totals, stages = Dataflow(), dict[Node, Node](), list[Member]()
    for walk in walks:
        given = totals | {x.value: flow.load(x.buffer, element.index) for x in walk.reloads}
        own = walk.stores + (member.row_stores if walk is walks[-1] else [])
        copies = flow.copy(ancestors([*own, *walk.reductions], given), {}, given=given)
        stores = [cast(Store, copies[store]) for store in own]
        for node in walk.reductions:
            partials, flow.location = Buffer(piece.extent, node.dtype), node.location
            stores.append(
                flow.store(partials, piece.index, cast(Reduce, copies[node]).shared(piece))
            )
            totals[node] = flow.add(Reduce(node.kind, flow.load(partials, piece.index), (piece,)))
        nest = Nest((member.row, piece, element), tuple(stores))
        stages.append(Member.around(nest, member.sizes, member.lists))
    return stages


def _scheduled(member: Member, chunk: int, total: int, target: Target) -> Member:
    nest, tasks = member.nest, _pieces(member.sizes, chunk)
    if target.is_cuda:
        lanes = cuda_sizes.lanes_for(nest, member.element, divides=False)
    else:
        lanes = cpu_sizes.lanes_for(nest, member.element, target)
        most = min(target.threads * TASKS_PER_THREAD, total // CHUNKS["cpu"][0])
        tasks = max(1, min(tasks, ceil_div(most * sum(member.sizes), total)))
    nest = nest.scheduled(nest.axes, "pieces", chunk=chunk, lanes=lanes, tasks=tasks)
    kernel = replace(member.kernel, nests=[nest], reuses=_reusable(member))
    return replace(member, kernel=kernel)


def _reusable(member: Member) -> list[tuple[Buffer, Buffer]]:
    """A result may take the place of any input of its type that no later pass reads."""
    last = {x.buffer: n for n, walk in enumerate(member.walks) for x in walk.loads}
    return [
        (store.buffer, input)
        for number, walk in enumerate(member.walks)
        for store in walk.stores
        for input in member.kernel.inputs
        if input.dtype is store.dtype
        and input in member.lists
        and last.get(input, number + 1) <= number
    ]
