"""The translation of each StableHLO op into `ten`. Each module adds to `importer.RULES`."""

from . import (  # noqa: F401
    control_flow,
    dynamic,
    elementwise,
    indexing,
    movement,
    ragged,
    reductions,
    sorting,
    special_functions,
    windows,
)
