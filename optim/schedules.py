"""Learning-rate schedules: functions of the number of steps taken so far."""

import math
from collections.abc import Callable

from ..frontend import api as bl

Schedule = Callable[[bl.ArrayLike], bl.Tensor]


def _warm_then_decay(
    shape: Schedule, peak: float, warmup_steps: int, total_steps: int, final: float
) -> Schedule:
    if not (0 <= warmup_steps < total_steps and 0 <= final <= peak):
        raise bl.program_error(
            f"a schedule got {peak=}, {warmup_steps=}, {total_steps=} and {final=}",
            hint="keep 0 <= warmup_steps < total_steps and 0 <= final <= peak",
        )

    def schedule(step: bl.ArrayLike) -> bl.Tensor:
        step = bl.astype(step, bl.float64)
        progress = bl.clip((step - warmup_steps) / (total_steps - warmup_steps), 0, 1)
        rising = peak * (step + 1) / max(warmup_steps, 1)
        return bl.where(step < warmup_steps, rising, final + (peak - final) * shape(progress))

    return schedule


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, final: float = 0) -> Schedule:
    """Rises linearly to `peak`, then falls along half a cosine to `final` at `total_steps`."""
    cosine = lambda progress: 0.5 + 0.5 * bl.cos(math.pi * progress)
    return _warm_then_decay(cosine, peak, warmup_steps, total_steps, final)


def warmup_linear(peak: float, warmup_steps: int, total_steps: int, final: float = 0) -> Schedule:
    """Rises linearly to `peak`, then falls linearly to `final` at `total_steps`."""
    return _warm_then_decay(lambda progress: 1 - progress, peak, warmup_steps, total_steps, final)


def step_decay(initial: float, every: int, factor: float = 0.1) -> Schedule:
    """Starts at `initial`, and is multiplied by `factor` after each `every` steps."""
    if not (initial >= 0 and every >= 1 and factor > 0):
        raise bl.program_error(
            f"step_decay got {initial=}, {every=} and {factor=}", hint="pass positive numbers"
        )
    return lambda step: initial * factor ** bl.astype(bl.floor_divide(step, every), bl.float64)
