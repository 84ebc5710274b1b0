"""The `xdsl.universe` entry point, by which stock `xdsl-opt` loads our dialects and passes."""

from xdsl.universe import XDSL_UNIVERSE, Universe

from ..dialects.registry import DIALECTS
from ..passes.pipelines import PASSES

UNIVERSE = Universe(
    all_dialects=dict(DIALECTS),
    all_passes={
        name: load for name, load in PASSES.items() if name not in XDSL_UNIVERSE.all_passes
    },
)
