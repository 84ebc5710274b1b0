"""Checks of the options of optimizers."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from ..frontend import api as bl


class OptionError(bl.CompileError, ValueError):
    """An option that makes no sense. PyTorch's optimizers raise `ValueError` for one."""


def refusal(owner: object, name: str, value: object, wanted: str) -> OptionError:
    located = bl.program_error(f"{type(owner).__name__} got {name}={value!r}")
    return OptionError(located.position, located.problem, hint=f"pass {wanted}")


def check_option(owner: object, name: str, wanted: str, valid: Callable[[Any], bool]) -> None:
    """Refuses a nonsensical option. A traced one has no value yet, and is let through."""
    value = getattr(owner, name)
    if getattr(value, "shape", None) == ():
        if isinstance(value, bl.Tensor):
            return
        value = float(value)
    if not isinstance(value, Real) or not valid(value):
        raise refusal(owner, name, value, wanted)


def check_switch(owner: object, *names: str) -> None:
    for name in names:
        check_option(owner, name, "True or False", lambda x: x in (0, 1))


def check_non_negative(owner: object, *names: str) -> None:
    for name in names:
        check_option(owner, name, "a finite number, 0 or more", lambda x: 0 <= x < math.inf)


def check_decay_rate(owner: object, *names: str) -> None:
    for name in names:
        check_option(owner, name, "a number from 0 to below 1", lambda x: 0 <= x < 1)


def is_zero(option: Any) -> bool:
    """Whether an option is known to be 0 while tracing."""
    return isinstance(option, Real) and option == 0
