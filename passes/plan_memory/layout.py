"""The memory plan of a function of kernel calls, worked out without changing the function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from ...dialects.budget import format_size
from ...dialects.diagnostics import describe
from ...dialects.kern import ForeachOp, KernelOp
from ...dialects.ten import ScanOp, SwitchOp, UndefinedOp, WhileOp, replaced_by
from .assign import Assigner, Planner
from .branches import plan_switch, plan_undefined
from .loops import plan_loop
from .order import Order
from .packing import Request, live_bytes, pack
from .places import Alternate, Argument, Launch, Loop, Part, Place, Result, Same, Step, Switch
from .ties import Sharing

PLANNERS: dict[type[Operation], Planner] = {
    ScanOp: plan_loop,
    WhileOp: plan_loop,
    SwitchOp: plan_switch,
    UndefinedOp: plan_undefined,
}


class Temporary(NamedTuple):
    """A part of the arena, and the steps from `first` to `last` during which it is live."""

    value: SSAValue  # the first that it holds
    nbytes: int
    first: int
    last: int
    offset: int

    def __str__(self) -> str:
        owner = self.value.owner
        where = describe(owner if isinstance(owner, Operation) else owner.parent_op())
        return f"{format_size(self.nbytes)}: {self.value.type} from {where}"


@dataclass
class Layout:
    arguments: list[Place]
    results: list[Place]  # a donated argument's place is in both lists
    steps: list[Step]
    timeline: list[Operation]  # the op behind each step, with each body counted once
    temporaries: dict[Place, Temporary]
    arena_bytes: int

    def live_bytes(self) -> list[int]:
        """The bytes of the arena that are live at each step of the timeline."""
        requests = [Request(*each[1:4]) for each in self.temporaries.values()]
        return live_bytes(requests, len(self.timeline))

    def live_at_peak(self) -> list[Temporary]:
        """The temporaries that are live when the most bytes are, largest first."""
        live = self.live_bytes()
        peak = live.index(max(live)) if live else 0
        found = [each for each in self.temporaries.values() if each.first <= peak <= each.last]
        return sorted(found, key=lambda each: -each.nbytes)

    def describe_peak(self) -> str:
        """The five largest, as lines for an error message."""
        lines = (f"\n    {each}" for each in self.live_at_peak()[:5])
        return "the largest tensors that are live at the peak:" + "".join(lines)


def lay_out(function: FuncOp) -> Layout:
    block = function.body.block
    order = Order(block)
    donations = replaced_by(function)
    order.delay_updates({order.yielded[at]: block.args[old] for old, at in donations.items()})

    siblings = function.parent.ops if function.parent else ()
    kernels = {
        op.sym_name.data: Sharing.of(op) for op in siblings if isinstance(op, KernelOp | ForeachOp)
    }
    assigner = Assigner(order, kernels, PLANNERS)
    arguments = [assigner.bind(value, assigner.new_place(value)) for value in block.args]
    for position, place in enumerate(arguments):
        place.where, place.writable = Argument(position), position in donations
    results = [assigner.new_place(value) for value in order.yielded]
    for position, place in enumerate(results):
        place.where = Result(position)
    for argument, result in donations.items():
        results[result] = arguments[argument]
    assigner.aim(zip(order.yielded, results))
    assigner.run()
    sources = [assigner.places[value] for value in order.yielded]
    assigner.deliver(block.last_op or function, list(zip(sources, results)))

    timeline: list[Operation] = []
    spans: dict[Place, tuple[int, int]] = {}
    _find_live_ranges(assigner.steps, 0, timeline, spans)
    requests = [Request(place.nbytes, *span) for place, span in spans.items()]
    offsets, arena_bytes = pack(requests)
    temporaries = {
        place: Temporary(place.value, *request, offset)
        for place, request, offset in zip(spans, requests, offsets)
    }
    return Layout(arguments, results, assigner.steps, timeline, temporaries, arena_bytes)


def _find_live_ranges(
    steps: list[Step], depth: int, timeline: list[Operation], spans: dict[Place, tuple[int, int]]
) -> set[Place]:
    """Liveness: records each temporary's live range in `spans`.

    Returns those that belong to an outer block, which stay live all through its loop or switch.
    """
    borrowed: set[Place] = set()

    def keep_live(places: Iterable[Place], first: int) -> None:
        for place in places:
            start = spans[place][0] if place in spans else first
            spans[place] = (min(start, first), len(timeline) - 1)
            if place.depth < depth:
                borrowed.add(place)

    def take_step(op: Operation, places: Iterable[Place]) -> list[Place]:
        timeline.append(op)
        used = [each for place in places for each in _temporaries_under(place)]
        keep_live(used, len(timeline) - 1)
        return used

    def inside(body: list[Step]) -> set[Place]:
        return _find_live_ranges(body, depth + 1, timeline, spans)

    for step in steps:
        first = len(timeline)
        match step:
            case Loop(op, _, condition, body, after):
                tested = take_step(op, [condition]) if condition else []
                keep_live([*tested, *inside(body)], first)
                first = len(timeline)
                keep_live(inside(after), first)
            case Switch(op, selector, branches):
                take_step(op, [selector])
                keep_live([place for branch in branches for place in inside(branch)], first + 1)
            case Launch(op, inputs, outputs):
                take_step(op, [*inputs, *outputs])
            case _:
                take_step(step.op, step[1:])
    return borrowed


def _temporaries_under(place: Place) -> Iterator[Place]:
    match place.where:
        case None:
            yield place
        case Part(outer) | Same(outer):
            yield from _temporaries_under(outer)
        case Alternate(even, odd):
            yield from _temporaries_under(even)
            yield from _temporaries_under(odd)
        case _:
            pass
