"""Sorting on a CPU.

strategies.py   `selection` and `radix_sort`: how rows and their parts go to tasks
rows.py         the keys of a row, and the ways to pick out those that a task must sort
pairs.py        the two stable sorts of what was picked: by counting, and by radix
"""

from .strategies import RadixSort, Selection

__all__ = ["RadixSort", "Selection"]
