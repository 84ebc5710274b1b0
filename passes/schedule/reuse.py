"""In-place results: finds the inputs of a kernel that a result may overwrite.

Every strategy keeps two promises. At one point of a nest, all loads of a pass over the points
come before its stores. And a store happens in the first pass that can compute its value.
"""

from __future__ import annotations

from ..nests import Buffer, Dot, Kernel, Nest, ancestors
from ..targets.row_passes import depths


def reusable(kernel: Kernel) -> list[tuple[Buffer, Buffer]]:
    """Pairs of a result and an input that may share their memory."""
    stores = [store for nest in kernel.nests for store in nest.stores]
    pairs: list[tuple[Buffer, Buffer]] = []
    for nest in kernel.nests:
        elsewhere = {
            load.buffer for each in kernel.nests if each is not nest for load in each.loads
        }
        for result, input in _reusable_in(nest):
            whole = sum(store.buffer is result for store in stores) == 1
            if whole and input not in elsewhere and result not in kernel.updated:
                pairs += [(result, input)] if input in kernel.inputs else []
    return pairs


def _reusable_in(nest: Nest) -> list[tuple[Buffer, Buffer]]:
    if nest.is_ordered or nest.composite or (nest.share and nest.of_type(Dot)):
        return []
    passes = depths(nest.nodes)
    reread = set(ancestors(arg for dot in nest.of_type(Dot) for arg in dot.args))
    points = set(nest.axes).difference([nest.share], *(dot.over for dot in nest.of_type(Dot)))
    walked = [*(s for s in nest.stores if s.axes == points), *(f.args[0] for f in nest.foldings)]
    last_pass = max((passes[node] for node in walked), default=0)
    pairs: list[tuple[Buffer, Buffer]] = []
    for store in nest.stores:
        if passes[store] < last_pass or any(store.axes < each.axes for each in nest.stores):
            continue
        # A value for a whole row may be loaded again at each of its points.
        busy = reread if store.axes == points else set(ancestors(nest.foldings))
        # What a later store needs beside its reductions is loaded only once those are done.
        later = (each for each in nest.stores if passes[each] > passes[store])
        busy = busy.union(ancestors(later, set(nest.foldings)))
        result = store.buffer
        for input in dict.fromkeys(load.buffer for load in nest.loads):
            loads = [load for load in nest.loads if load.buffer is input]
            in_step = all(load.offset == store.offset and load not in busy for load in loads)
            if in_step and (input.count, input.dtype) == (result.count, result.dtype):
                pairs.append((result, input))
    return pairs
