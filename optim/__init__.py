"""Optimizers: `init(params)` gives a state, and `update(params, grads, state)` takes a step."""

from .base import Optimizer
from .muon import Muon
from .rules import LAMB, SGD, Adam, AdamW
from .scaling import LossScale, clip_by_global_norm, global_norm
from .schedules import step_decay, warmup_cosine, warmup_linear

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "LossScale",
    "Muon",
    "Optimizer",
    "clip_by_global_norm",
    "global_norm",
    "step_decay",
    "warmup_cosine",
    "warmup_linear",
]
