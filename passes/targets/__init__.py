"""The strategies of each target: the ways in which a nest can become loops, lanes and threads.

strategy.py   the protocol: `choose`, `verify`, `grid` and `lower`
fields.py     the types and allowed values of a strategy's fields
backend.py    a target's list of strategies, and what the passes ask of it
registry.py   the back end of each kind of target
cpu/, cuda/   one module or folder for each strategy; `__init__.py` lists them
pieces/       the part of `kern.foreach`'s strategy that is the same on both

The other modules are analyses and rewrites of nests that both targets use.
"""
