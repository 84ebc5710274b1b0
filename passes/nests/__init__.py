"""Kernels as plain Python objects, for the passes that build, rewrite and lower them.

They mirror the `kern` dialect one to one. A pass reads them from the IR and writes them back.
"""

# ruff: noqa: F401 (re-exports)

from . import attention, ragged, sorting  # they register their readers
from .form import Form, Product, contiguous_axis, form_of, rows_form
from .kernel import Kernel
from .nest import Dataflow, Nest
from .nodes import (
    Addressed,
    Apply,
    Buffer,
    Check,
    Composite,
    Const,
    Cumulate,
    Dot,
    Folding,
    Load,
    Node,
    Position,
    Reduce,
    Result,
    Store,
    Symbol,
    ancestors,
    extent_of,
    long_axes,
    volume,
)
from .table import KernelTable
