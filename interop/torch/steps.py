"""Runs an FX graph as compiled segments, with the ops that backlit lacks left to PyTorch.

Nodes are put in stages, each as early as its inputs allow: a segment, then PyTorch's nodes. A view
belongs to no stage. Each segment that reads it has its own copy, and PyTorch takes it from its
base, so that results alias one another as they do in eager mode.
"""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from ...dialects.sizes import Values, VaryingSizeError, dims_in, evaluated
from .bounds import Bounds
from .nodes import (
    ADDRESSING,
    aten,
    base_of,
    fake,
    has_offset,
    is_number,
    is_view,
    likely_size,
    tensors_of,
    updates_before,
    writes,
)
from .operators import ours
from .rules.table import Unsupported, element, numbers_to_know, rule_for
from .segment import Segment, Untranslatable
from .sizes import NeedsFixedSizes, is_symbolic, varying_symbols
from .tensors import is_dense
from .updates import is_update

# What PyTorch does for us, with no work in it worth a warning.
_BOOKKEEPING = (
    *(operator.getitem, ours.seed.default, aten._assert_async.msg),
    *(aten.empty_strided.default, aten.new_empty_strided.default),
)


def main_gpu(nodes: Iterable[Node]) -> torch.device | None:
    """The GPU that holds most of the tensors, if any does."""
    counts = Counter(x.device for node in nodes for x in tensors_of(node) if x.is_cuda)
    return counts.most_common(1)[0][0] if counts else None


def obstacle(node: Node, gpu: torch.device | None) -> str | None:
    """Why a call has to run in PyTorch, as far as its op and its types tell."""
    if node.target is operator.getitem:
        return obstacle(node.all_input_nodes[0], gpu)
    if rule_for(node.target) is None or (writes(node) and not is_update(node)):
        return ""
    operands = [x for x in node.all_input_nodes if not is_number(x)] + numbers_to_know(node)
    try:
        for each in (node, *operands):
            if not tensors_of(each) or any(map(is_symbolic, tensors_of(each))):
                return "with a size or a number that depends on data"
            for tensor in tensors_of(each):
                element(tensor.dtype)
                if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.device == gpu):
                    return f"on {tensor.layout} tensors on {tensor.device}"
    except Unsupported as error:
        return str(error)
    return None


def _draws(node: Node) -> bool:
    """Whether the node takes numbers from PyTorch's generator, which makes its place matter."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and node.target is not ours.seed.default


def _standing_for_their_base(results: Sequence[Node]) -> set[Node]:
    """The results that are views only because an op was decomposed, or a write was undone.

    Autograd forbids writing to a view that a function returns, so these must not look like views.
    """
    bases = {x: base_of(x) for x in results if is_view(x) and base_of(x).op == "call_function"}
    views = Counter(bases.values())
    count = lambda node: sum(likely_size(x.numel(), -1) for x in tensors_of(node))
    return {x for x, base in bases.items() if views[base] == 1 or count(x) == count(base)}


class Steps:
    """The steps of a `specialized` graph. Each is a `Segment`, or a node that PyTorch runs."""

    def __init__(self, graph: Graph, constants: GraphModule, bounds: Bounds) -> None:
        self.constants, self.bounds = constants, bounds
        self.nodes: list[Node] = list(graph.nodes)
        self.inputs = graph.find_nodes(op="placeholder")
        self.calls = [
            node
            for node in self.nodes
            if node.op == "call_function"
            and node.target is not aten._assert_tensor_metadata.default
        ]
        gpu = main_gpu(self.nodes)
        self.left = {node: why for node in self.calls if (why := obstacle(node, gpu)) is not None}
        # PyTorch runs an update too, unless `_plan` moves it into the segment of its source.
        self._updates = {x for x in self.calls if is_update(x) and x not in self.left}
        self.left |= dict.fromkeys(self._updates, "")
        self.faulty: set[Node] = set()
        while True:
            try:
                self._leave_addressed_memory()
                self.steps = self._plan()
                break
            except Untranslatable as error:
                self._leave(error)
        self.segments = [step for step in self.steps if isinstance(step, Segment)]
        self._disguised = _standing_for_their_base(self.nodes[-1].all_input_nodes)

    def _leave(self, error: Untranslatable) -> None:
        node, cause = error.node, error.__cause__
        if not isinstance(cause, Unsupported) and self.bounds.dims:
            symbols = varying_symbols(node, self.bounds.sizes)
            dims = dims_in(cause.sizes) if isinstance(cause, VaryingSizeError) else []
            at_fault = {x for x, (dim, _) in self.bounds.dims.items() if dim in dims}
            raise NeedsFixedSizes(node, at_fault or symbols) from cause
        parts = (user for user in node.users if user.target is operator.getitem)
        self.left |= dict.fromkeys([node, *parts], str(cause))
        self._updates.discard(node)
        if not isinstance(cause, Unsupported):
            self.faulty.add(node)
            message = f"backlit met an internal error at {node.target}: {cause!r}"
            message += "; that op runs in PyTorch. Please report this"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _leave_addressed_memory(self) -> None:
        """Only PyTorch's own updates keep a tensor's offset, and the memory around it.

        `as_strided` counts on that. So does AOTAutograd, when it makes a result that is a view
        again from a written input.
        """
        for node in self.calls:
            if node in self.left and node.target in ADDRESSING:
                for update in updates_before(node.all_input_nodes[0])[:-1]:
                    self.left.setdefault(update, "before as_strided")
        for node in filter(is_view, self.nodes[-1].all_input_nodes):
            *updates, source = updates_before(node)
            if source.op == "placeholder" and has_offset(source):
                self.left |= dict.fromkeys(updates, "on a slice that is written and returned")

    def _stages(self, views: set[Node]) -> dict[Node, int]:
        """A number for each node: odd for segments, and even for PyTorch."""
        stage = dict.fromkeys(self.nodes, 0)
        latest = last_write = last_draw = 0
        for node in self.calls:
            earliest = max([last_write, *(stage[each] for each in node.all_input_nodes)])
            if writes(node):  # all that comes before it may read the old value
                earliest = latest
            elif _draws(node):
                earliest = max(earliest, last_draw)
            waits = node not in views and earliest % 2 == (node in self.left)
            stage[node] = earliest + waits
            latest = max(latest, stage[node])
            last_write = stage[node] if writes(node) else last_write
            last_draw = stage[node] if _draws(node) else last_draw
        return stage

    def _plan(self) -> list[Segment | Node]:
        views = {node for node in self.calls if is_view(node) and node not in self.left}
        stage, output = self._stages(views), self.nodes[-1]
        computed = [node for node in self.calls if node not in views]
        stage[output] = -1
        readers: dict[Node, set[Node]] = {node: set() for node in self.nodes}
        for node in (*computed, output):
            for each in node.all_input_nodes:
                while each in views:
                    each = each.all_input_nodes[0]
                readers[each].add(node)
        stage |= self._stages_in_place(stage, readers)
        leaves = lambda node: writes(node) or any(stage[x] != stage[node] for x in readers[node])
        returned = {base_of(x) for x in output.all_input_nodes if not x.meta.get("is_only_saved")}
        steps: list[Segment | Node] = []
        for number in sorted({stage[node] for node in computed}):
            members = [node for node in computed if stage[node] == number]
            if number % 2 == 0:
                steps += members
            elif outputs := list(filter(leaves, members)):
                steps.append(self._segment(members, outputs, views, returned))
        return steps

    def _stages_in_place(
        self, stage: dict[Node, int], readers: dict[Node, set[Node]]
    ) -> dict[Node, int]:
        """For each update that the segment of its source can do in place, that segment's stage.

        Nothing later may read the old value, be it through a view that PyTorch has taken.
        """
        if any(writes(node) and not is_update(node) for node in self.calls):
            return {}  # an input may get other memory
        found: dict[Node, int] = {}
        for node in self._updates:
            target, number = node.all_input_nodes[0], stage[base_of(node.all_input_nodes[-1])]
            is_last = all(
                0 <= stage[x] <= number and not is_view(x) for x in readers[target] - {node}
            )
            if number % 2 and is_last and is_dense(fake(target)):
                found[node] = number
        return found

    def _segment(
        self, members: list[Node], outputs: list[Node], views: set[Node], returned: set[Node]
    ) -> Segment:
        inside = set(members)
        for node in reversed(self.calls):
            if node in inside:
                inside.update(each for each in node.all_input_nodes if each in views)
        nodes = [node for node in self.calls if node in inside]
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        dims = dims_in(self.bounds.sizes.values())
        return Segment(nodes, list(read), outputs, returned, dims)

    def lacking(self) -> list[str]:
        """The ops that are left to PyTorch because backlit does not have them."""
        names = {
            f"{node.target} {why}".strip()
            for node, why in self.left.items()
            if tensors_of(node)
            and not (node.target in _BOOKKEEPING or writes(node) or node in self.faulty)
            and not (node.target in ADDRESSING and is_view(node) and base_of(node) in self.inputs)
        }
        return sorted(names)

    def run(self, arguments: Sequence[Any], dims: Values) -> Any:
        values = dict(zip(self.inputs, arguments))

        def operand(x: Any, of_node: Callable[[Node], Any]) -> Any:
            return of_node(x) if isinstance(x, Node) else evaluated(x, dims)

        def get(node: Node) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(self.constants)
            if node not in values:
                function: Any = node.target
                args, options = map_aggregate((node.args, node.kwargs), lambda x: operand(x, get))
                values[node] = function(*args, **options)
            return values[node]

        try:
            for step in self.steps:
                if isinstance(step, Segment):
                    results = step([get(node) for node in step.inputs], dims)
                    values.update(zip(step.outputs, results))
                else:
                    get(step)
            result = lambda node: get(node).detach() if node in self._disguised else get(node)
            return map_aggregate(self.nodes[-1].args[0], lambda x: operand(x, result))
        finally:
            values.clear()  # `get` is in a cycle, which would hold them until a collection
