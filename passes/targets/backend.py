"""A target's strategies, as the `schedule` pass and the lowering passes use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from ...dialects import kern
from ...dialects.base import require
from ...dialects.diagnostics import CompileError
from ...dialects.target import Target
from ..nests import Dot, Form, Kernel, Nest, Reduce
from ..nests.foreach import Member, members_of
from .pieces.launch import ForeachLaunch
from .pieces.strategy import Pieces
from .strategy import NestStrategy, Strategy

NestStrategyT = TypeVar("NestStrategyT", bound=NestStrategy[Any])
StrategyT = TypeVar("StrategyT", bound=Strategy)

Launches = list[list[Nest]]
"""Scheduled nests, launch by launch."""


@dataclass
class Backend(Generic[NestStrategyT]):
    kind: str
    title: str
    """How a message names the target."""
    strategies: Sequence[type[NestStrategyT]]
    """In the order in which they are offered a nest. The first that takes it gets it."""
    foreach: Sequence[type[Pieces]]
    """The same for the members of a `kern.foreach`."""
    finish: Callable[[Nest, Target], Nest]
    """Schedules a nest that adds the shares of a split reduction, which are its last axis."""
    prepare: Callable[[ModuleOp, Target], None] | None = None
    """A rewrite of the whole module that comes before any choice."""

    def choose(self, nest: Nest, form: Form, target: Target) -> Launches:
        for strategy in self.strategies:
            if nest.varies and not strategy.takes_varying_sizes:
                continue
            if form.product and form.across and not strategy.sums_strips:
                continue
            if not strategy.is_offered(target):
                continue
            if (choice := strategy.choose(nest, form, target)) is not None:
                if form.kind == "segments" and choice.finishing:
                    return [list(choice.nests), *self.choose(choice.finishing[0], form, target)]
                second = [self.finish(each, target) for each in choice.finishing]
                return [list(choice.nests), second] if second else [list(choice.nests)]
        if form.product and form.across:
            problem = f"{self.title} cannot sum in this matmul's epilogue"
            raise CompileError(form.across[0].location, problem, hint="cut the nest in two")
        assert nest.varies, f"{self.title} has no strategy for the form '{form.kind}'"
        where, hint = (nest.foldings or nest.stores)[0].location, "give these axes fixed sizes"
        problem = f"{self.title} cannot run this op on sizes that vary"
        raise CompileError(where, problem, hint=hint)

    def choose_member(self, member: Member, total: int, target: Target) -> list[Member]:
        """What a member of a `kern.foreach` does in each launch."""
        offered = (each for each in self.foreach if each.is_offered(target))
        return next(filter(None, (each.choose(member, total, target) for each in offered)))

    def members_side_by_side(self, members: Sequence[Member]) -> list[list[Member]]:
        """Scheduled, independent members in as few launches as their strategies allow."""
        names = {each.name for each in self.foreach if each.is_cooperative}
        is_alone = lambda x: x.nest.schedule.strategy in names
        others = [each for each in members if not is_alone(each)]
        return [*([each] for each in members if is_alone(each)), *filter(None, [others])]

    def side_by_side(self, nests: Sequence[Nest]) -> Launches:
        """Scheduled, independent nests in as few launches as their strategies allow."""
        names = {each.name for each in self.strategies if not each.shares_launches()}
        alone = [nest for nest in nests if nest.schedule and nest.schedule.strategy in names]
        others = [nest for nest in nests if all(nest is not each for each in alone)]
        return [*([nest] for nest in alone), *filter(None, [others])] or [[]]

    def read(self, op: kern.KernelOp, kernel: Kernel, target: Target) -> list[NestStrategyT]:
        """The verified strategy of each nest of a kernel."""
        found: list[NestStrategyT] = []
        for nest in kernel.nests:
            with self._reading(op, nest, self.strategies) as strategy:
                require(strategy.takes_varying_sizes or not nest.varies, "its sizes must be fixed")
                is_alone = len(kernel.nests) == 1
                require(is_alone or strategy.shares_launches(), "it needs a kernel of its own")
                is_product = nest.of_type(Dot) and not (nest.composite or nest.is_ordered)
                has_sums = is_product and nest.of_type(Reduce)
                require(strategy.sums_strips or not has_sums, "it takes no sums beside a dot")
                strategy.verify(nest, target)
                strategy.verify_grid(nest)
                found.append(strategy)
        return found

    def read_foreach(self, op: kern.ForeachOp, target: Target) -> ForeachLaunch:
        members, found = members_of(op), list[Pieces]()
        for member in members:
            with self._reading(op, member.nest, self.foreach) as strategy:
                is_alone = len(members) == 1
                require(is_alone or not strategy.is_cooperative, "it needs a kernel of its own")
                strategy.verify(member, target)
                found.append(strategy)
        return ForeachLaunch(members, found)

    @contextmanager
    def _reading(
        self, op: Operation, nest: Nest, kinds: Sequence[type[StrategyT]]
    ) -> Iterator[StrategyT]:
        """Gives the nest's strategy. A fault in it, or one raised later, is reported at `op`."""
        if (schedule := nest.schedule) is None:
            raise CompileError(op, "the kernel has no schedule", hint="run 'schedule' first")
        by_name = {each.name: each for each in kinds}
        try:
            if schedule.strategy not in by_name:
                problem = f"{self.title} has no strategy '{schedule.strategy}' for this kernel"
                raise VerifyException(f"{problem}; choose from {', '.join(by_name)}")
            yield by_name[schedule.strategy].read(schedule)
        except VerifyException as fault:
            hint = (
                "mend it (see docs/strategies.md), "
                f"or remove it and run 'schedule' with the target {self.kind}"
            )
            raise CompileError(
                op, f"the schedule {schedule} is wrong: {fault}", hint=hint
            ) from None
