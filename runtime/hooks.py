"""What arrays and executables offer, but higher layers implement.

The root of the package sets each of these on `import backlit`, before any other code can run.
"""

from collections.abc import Callable
from os import PathLike
from types import ModuleType
from typing import Any

array_namespace: ModuleType
"""The array functions, on which the operators and methods of arrays dispatch by name."""

write_report: Callable[[Any, str | PathLike[str]], None]
"""Writes the HTML report of an `Executable`."""
