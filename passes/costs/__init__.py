"""The cost model: a roofline, which `fuse`, `schedule`, `remat` and the PyTorch partition all ask.

    roofline  the cycles that some `Work` takes on a target
    ops       the work of tensor ops, from their `HasCost`
    nests     the work of a nest, with the lanes and the threads that a strategy will give it
    storing   whether an elementwise result is cheaper to store or to compute again

It ranks choices, and does not predict seconds. `docs/cost-model.md` describes it.
"""

# ruff: noqa: F401 (re-exports)

from .ops import is_cheap, is_heavy, is_view, viewed, work_of
from .roofline import Work, cycles
