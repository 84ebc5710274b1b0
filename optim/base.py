"""What the optimizers share: their state, master weights, schedules, masks and skipped steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..frontend import api as bl
from ..frontend.array.sharding import is_sharded, outline, real_elements, shares_in, sums_over_ranks
from .options import check_non_negative

State = dict[str, Any]
Rate = float | bl.Tensor | Callable[[bl.Tensor], Any]


def working_type(x: Any) -> Any:
    """The type in which `x` is updated: float32, or float64 if that is its own."""
    return bl.float64 if bl.result_type(x) == bl.float64 else bl.float32


def _is_narrow(x: Any) -> bool:
    return bl.result_type(x) != working_type(x)


def _like(param: Any, dtype: Any, make: Callable[..., Any]) -> Any:
    """`make(param, dtype)`, or only its shape and type if `param` has no more than that."""
    is_planned = isinstance(param, bl.ShapeDtypeStruct)
    return bl.ShapeDtypeStruct(param.shape, dtype) if is_planned else make(param, dtype)


def sum_of_squares(x: Any, is_real: Any = None) -> bl.Tensor:
    """`is_real` leaves out the padding of a share."""
    return bl.sum(x * x if is_real is None else bl.where(is_real, x * x, 0))


@dataclass(frozen=True)
class Optimizer(ABC):
    """An update rule for a tree of parameters.

    The state is a dict. It has `step`, a tree like the parameters for each moment and, if any
    parameter is 16 bits wide, `master` with the float32 weights behind those.

    `lr` is a number, or a function of the number of steps taken so far. `decay_mask` is a tree of
    booleans like the parameters, or a function from the parameters to one: weight decay applies
    where it is true.

    For sharded parameters the state is sharded too, and norms span the ranks.
    """

    lr: Rate = 1e-3
    decay_mask: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.lr):
            check_non_negative(self, "lr")

    @abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the tensors that are kept for each parameter."""

    @abstractmethod
    def _factors(self, lr: bl.Tensor, step: bl.Tensor) -> Sequence[bl.Tensor]:
        """The scalars of this step, computed once in float64. `step` counts from 1."""

    @abstractmethod
    def _rule(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        """The new weight and moments of one tensor."""

    def _normed(
        self, factors: Sequence[bl.Tensor], decays: bool, w: Any, g: Any, *moments: Any
    ) -> tuple[bl.Tensor, ...]:
        """The tensors whose norms `_rule` needs. For a share, their squares end `factors`."""
        return ()

    def _apply(self, fn: Callable[..., Any], *columns: list[Any]) -> Sequence[Sequence[Any]]:
        return bl.foreach(fn, *columns)

    def init(self, params: Any) -> State:
        """The state before the first step. A `ShapeDtypeStruct` gets others as its state."""
        shares_in(params, "params")
        for path, param in zip(bl.tree.paths(params), bl.tree.leaves(params)):
            if not bl.isdtype(bl.result_type(param), "real floating"):
                raise bl.program_error(
                    f"params{path} has type {bl.result_type(param)}",
                    hint="an optimizer updates floating-point arrays: keep the others apart",
                )
        state: State = {"step": bl.zeros((), dtype=bl.int32)}
        zeros = lambda p, dtype: bl.zeros_like(p, dtype=dtype)
        for name in self._moments():
            state[name] = bl.tree.map(lambda p: _like(p, working_type(p), zeros), params)
        if any(map(_is_narrow, bl.tree.leaves(params))):
            master = lambda p: _like(p, bl.float32, bl.astype) if _is_narrow(p) else None
            state["master"] = bl.tree.map(master, params)
        return state

    def update(
        self,
        params: Any,
        grads: Any,
        state: State,
        *,
        scale: bl.ArrayLike = None,
        skip: bl.ArrayLike = None,
    ) -> tuple[Any, State]:
        """Takes one step, and returns the new `(params, state)`.

        The gradients are widened and then multiplied by the scalar `scale`. If the scalar `skip`
        is true, nothing changes.
        """
        weights = [bl.asarray(param) for param in bl.tree.leaves(params)]
        names, columns = self._columns(params, weights, grads, state)
        step = bl.asarray(state["step"])
        lr = self.lr(step) if callable(self.lr) else self.lr
        exact = [
            bl.astype(1.0 if scale is None else scale, bl.float64),
            *self._factors(bl.astype(lr, bl.float64), bl.astype(step + 1, bl.float64)),
        ]
        scalars = {
            dtype: [bl.astype(factor, dtype) for factor in exact]
            for dtype in dict.fromkeys(map(working_type, weights))
        }

        def operands(param: Any, grad: Any, decays: bool, master: Any, *moments: Any) -> Any:
            """Those of `_rule`."""
            dtype = working_type(param)
            multiplier, *factors = scalars[dtype]
            grad = bl.astype(grad, dtype)
            grad = grad if scale is None else grad * multiplier
            return factors, decays, param if master is None else master, grad, *moments

        def one_tensor(
            param: Any, squares: Any, grad: Any, decays: bool, master: Any, *moments: Any
        ) -> Any:
            factors, _, w, grad, *_ = operands(param, grad, decays, master, *moments)
            old, new = (w, *moments), self._rule([*factors, *squares], decays, w, grad, *moments)
            if skip is not None:
                new = [bl.where(skip, before, after) for before, after in zip(old, new)]
            return bl.astype(new[0], param.dtype), None if master is None else new[0], *new[1:]

        squares = self._squared_norms(params, operands, [weights, *columns])
        results = [[]] * (1 + len(names))
        if weights:
            results = self._apply(one_tensor, weights, squares, *columns)
        new_params, *parts = (bl.tree.unflatten(params, column) for column in results)
        new_state = dict(zip(names, parts))
        new_state["step"] = step + 1 if skip is None else bl.where(skip, step, step + 1)
        return new_params, {name: new_state[name] for name in state}

    def _squared_norms(
        self, params: Any, operands: Callable[..., Any], columns: list[list[Any]]
    ) -> list[tuple[Any, ...]]:
        """For each share, those of `_normed` over all ranks. A whole tensor needs none."""
        shares = shares_in(params, "params")
        chosen = {at: share for at, share in enumerate(shares) if share is not None}
        if not chosen or type(self)._normed is Optimizer._normed:
            return [()] * len(shares)

        def own_sums(param: Any, is_real: Any, *rest: Any) -> tuple[Any, ...]:
            return tuple(sum_of_squares(x, is_real) for x in self._normed(*operands(param, *rest)))

        weights, *rest = ([column[at] for at in chosen] for column in columns)
        own = self._apply(own_sums, weights, [*map(real_elements, chosen.values())], *rest)
        ranks = next(iter(chosen.values())).ranks
        totals = sums_over_ranks([x for column in own for x in column], ranks)
        found = {at: tuple(totals[number :: len(chosen)]) for number, at in enumerate(chosen)}
        return [found.get(at, ()) for at in range(len(shares))]

    def _columns(
        self, params: Any, weights: list[bl.Tensor], grads: Any, state: State
    ) -> tuple[list[str], list[list[Any]]]:
        """The names in the state; and the checked gradients, mask, master weights and moments."""
        names = ["master", *self._moments()]
        expected = {"step", *(names if any(map(_is_narrow, weights)) else names[1:])}
        if not isinstance(state, dict) or set(state) != expected:
            found = f"the keys {list(state)}" if isinstance(state, dict) else "another type"
            raise bl.program_error(
                f"{type(self).__name__} needs a state with the keys {sorted(expected)} for these "
                f"parameters, but this one has {found}",
                hint="make the state with this optimizer's init(params)",
            )

        def checked(name: str, tree: Any, is_master: bool = False) -> list[Any]:
            leaves = bl.tree.leaves(tree, like=params, name=name)
            for index, (weight, leaf) in enumerate(zip(weights, leaves)):
                if is_sharded(leaf):
                    path = bl.tree.paths(params)[index]
                    raise bl.program_error(
                        f"{name}{path} is sharded, but params{path} is whole",
                        hint="update the sharded parameters, with a state that init made of them",
                    )
                shape = () if isinstance(leaf, float) else getattr(leaf, "shape", None)
                if shape != (None if is_master and not _is_narrow(weight) else weight.shape):
                    path = bl.tree.paths(params)[index]
                    found = f"is {type(leaf).__name__}" if shape is None else f"has shape {shape}"
                    raise bl.program_error(
                        f"{name}{path} {found}, but params{path} is {weight.type}",
                        hint="pass the gradients and the state of these parameters",
                    )
            return leaves

        whole = outline(params)
        mask = self.decay_mask(whole) if callable(self.decay_mask) else self.decay_mask
        decays = [True] * len(weights)
        if mask is not None:
            flags = bl.tree.leaves(mask, like=whole, name="decay_mask")
            decays = [bool(flag.part if is_sharded(flag) else flag) for flag in flags]
        masters = [None] * len(weights)
        if "master" in state:
            masters = checked("state['master']", state["master"], is_master=True)
        moments = [checked(f"state[{name!r}]", state[name]) for name in names[1:]]
        return names, [checked("grads", grads), decays, masters, *moments]
