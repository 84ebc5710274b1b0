"""Plans a switch. Every branch writes the same places, and their temporaries share the arena.

A result takes the place of an operand that dies, if some branch passes that operand through or
updates it in place. So neither an untouched cache nor a skipped update is copied.
"""

from __future__ import annotations

from xdsl.ir import Block

from ...dialects.ten import SwitchOp, UndefinedOp
from .assign import Assigner
from .order import Order
from .places import Place, Same, Step, Switch
from .ties import ties_of


def plan_switch(outer: Assigner, op: SwitchOp, inputs: list[Place]) -> None:
    index, *operands = inputs
    dying = {place for place in operands if outer.can_write(place, 1)}
    placed = {  # those whose home is an operand choose first
        y for y in op.results if (home := outer.homes.get(y)) in dying and outer.try_taking(y, home)
    }
    ties = ties_of(op, outer.kernels)
    for y in (y for y in op.results if y not in placed):
        if not (y.index in ties and outer.try_taking(y, inputs[ties[y.index]])):
            outer.define(y)
    places = [outer.places[y] for y in op.results]
    branches = [_plan_branch(outer, op, block, operands, dying, places) for block in op.blocks]
    outer.steps.append(Switch(op, index, branches))


def plan_undefined(outer: Assigner, op: UndefinedOp, inputs: list[Place]) -> None:
    outer.bind(op.result, outer.new_place(op.result))


def _plan_branch(
    outer: Assigner,
    op: SwitchOp,
    block: Block,
    operands: list[Place],
    dying: set[Place],
    results: list[Place],
) -> list[Step]:
    order = Order(block)
    argument_in = dict(zip(operands, block.args))
    pairs = list(zip(order.yielded, results))
    order.delay_updates({y: argument_in[place] for y, place in pairs if place in argument_in})
    body, inside = outer.inner(order), dict[Place, Place]()
    for argument, place in zip(block.args, operands):
        inside[place] = body.bind(argument, body.new_place(argument))
        inside[place].where, inside[place].writable = Same(place), place in dying
    for y, place in pairs:
        if place not in inside:
            inside[place] = body.new_place(y)
            inside[place].where = Same(place)
    homes = [(y, inside[place]) for y, place in pairs if not isinstance(y.owner, UndefinedOp)]
    body.aim(homes)
    body.run()
    body.deliver(op, [(body.places[y], home) for y, home in homes])
    return body.steps
