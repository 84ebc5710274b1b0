"""Splits the joint graph: what the forward pass saves, and what the backward pass computes again.

It is min-cut rematerialization, priced by the cost model: saving a tensor costs a store and a
load, and computing it again costs its work. A budget raises the price of bytes. The price varies a
little from layer to layer, so that equal layers give way one by one and evenly spread.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import accumulate, islice
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...dialects import ten
from ...dialects.target import Target
from ...passes.costs import Work, cycles
from ...passes.min_cut import cheapest_to_keep
from .absent import is_gradient, mark_zero_gradients
from .derivatives import move_up_derivatives, repeats
from .exposure import exposed, mark_saved
from .layouts import channel_axes, save_channels_last
from .nodes import (
    aten,
    axis_order,
    base_of,
    fake,
    is_number,
    is_view,
    likely_size,
    tensors_of,
    writes,
)
from .operators import ours
from .rules.experts import GROUPED_PRODUCTS
from .rules.reductions import REDUCTIONS
from .rules.table import rule_for
from .sizes import LIKELY_SIZE

_NEVER = 1 << 90
_LAST_RESORT = _NEVER >> 20
"""The cost of saving what a checkpoint asks to recompute: above all but the impossible."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
"""Its multiples have fractions that spread evenly, however many layers there are."""
_RESOLUTION = 4
"""The cut needs whole numbers. Saving one byte costs this many."""
_FUSED_SAVE = 2
"""Saving a value that would else stay in registers costs this many times a stored one. Tuned."""
_PLAIN_INSTRUCTIONS = 2
"""For each element of an op that `_INSTRUCTIONS` does not list. Tuned."""
_INSTRUCTIONS = {
    getattr(aten, name): ten.ELEMENTWISE[name].COST
    for name in ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "rsqrt")
} | {ours.random: ten.ThreefryOp.COST, aten.sort: ten.ArgsortOp.COST, aten.topk: ten.ArgsortOp.COST}
_HEAVY = """
    lgamma digamma polygamma erfinv i0 igamma igammac special_zeta logcumsumexp cummax cummin
    grid_sampler_2d grid_sampler_3d _embedding_bag segment_reduce scatter_reduce index_reduce
    masked_scatter _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
"""Series, and ops of several gathers or passes. They cost at least as much as some logarithms."""
_INSTRUCTIONS |= {getattr(aten, name): 8 * _INSTRUCTIONS[aten.log] for name in _HEAVY.split()}
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.convolution, ours.attention)
_POOLS = (aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
_POOLING_INSTRUCTIONS = 16
"""For each element of the image: a few comparisons and selects in each window over it."""


def _count(tensor: torch.Tensor) -> int:
    return likely_size(tensor.numel(), LIKELY_SIZE)


def _bytes(node: Node) -> int:
    return sum(_count(tensor) * tensor.element_size() for tensor in tensors_of(node))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_product(node: Node) -> bool:
    return _packet(node) in _PRODUCTS or rule_for(node.target) in GROUPED_PRODUCTS


def _work(node: Node) -> Work:
    """What it takes to compute a node again."""
    op, inputs = _packet(node), [x for each in node.all_input_nodes for x in tensors_of(each)]
    if _is_read_through(node) or op in (None, aten._unsafe_view) or not tensors_of(node):
        return Work()
    result = tensors_of(node)[0]
    if op is aten.clone and axis_order(inputs[0]) == axis_order(result):
        return Work()
    written_and_read = 2 * _bytes(node)
    if _is_product(node):
        flops = 2 * _count(result) * _depth(node, inputs)
        traffic = written_and_read + sum(map(_bytes, node.all_input_nodes))
        is_half = result.element_size() == 2
        return (
            Work(half_flops=flops, bytes=traffic) if is_half else Work(flops=flops, bytes=traffic)
        )
    if op in _POOLS:
        return Work(_POOLING_INSTRUCTIONS * _count(inputs[0]), bytes=written_and_read)
    points = _count(inputs[0] if rule_for(node.target) in REDUCTIONS else result)
    instructions = points * _INSTRUCTIONS.get(op, _PLAIN_INSTRUCTIONS)
    if _is_stored(node):  # it cannot fuse with its reader, so a kernel of its own reads as much
        return Work(instructions, bytes=written_and_read + _bytes(node))
    return Work(instructions)


def _depth(product: Node, inputs: Sequence[torch.Tensor]) -> float:
    """The multiplications for each element of a product's result."""
    size = lambda x, axis: likely_size(x.shape[axis], LIKELY_SIZE)
    if _packet(product) is aten.convolution:
        return _count(inputs[1]) / max(size(inputs[1], 0), 1)
    if _packet(product) is ours.attention:  # two products over the keys; the softmax is as a third
        return 3 * size(fake(product.args[1]), -2)  # pyright: ignore[reportArgumentType]
    return size(inputs[1 if rule_for(product.target) in GROUPED_PRODUCTS else -1], -2)


def _is_read_through(node: Node) -> bool:
    """Whether it only changes the indices at which its readers load."""
    return is_view(node) or _packet(node) is aten.constant_pad_nd


def _is_stored(node: Node) -> bool:
    return any(_is_product(x) or (_is_read_through(x) and _is_stored(x)) for x in node.users)


class Cut:
    def __init__(
        self, joint: GraphModule, output_count: int, constant: Collection[int], machine: Target
    ) -> None:
        self.joint, self.output_count, self.machine = joint, output_count, machine
        # A budget tries many prices, and these do not depend on the price.
        self._rules = cache(self._made_from), cache(self._saving_cost), cache(self._redo)
        self.exposed = exposed(joint.graph, output_count, constant)
        self.nodes: list[Node] = list(joint.graph.nodes)
        self.channels = {node.name: axis for node, axis in channel_axes(self.nodes).items()}
        backward = self.backward = mark_zero_gradients(joint.graph, output_count)
        for node in self.nodes[:-1]:
            is_seed = is_gradient(node) or partitioners._must_be_in_backward(node)
            if is_seed or not backward.isdisjoint(node.all_input_nodes):
                backward.add(node)
        outputs: Sequence[Any] = self.nodes[-1].args[0]  # pyright: ignore[reportAssignmentType]
        read = [x for node in self.nodes if node in backward for x in node.all_input_nodes]
        read += [x for x in outputs[output_count:] if isinstance(x, Node)]
        self.needed = [node for node in dict.fromkeys(read) if node not in backward]
        self.results = {x for x in outputs[:output_count] if isinstance(x, Node)}
        depths = accumulate(_is_product(node) for node in self.nodes)
        self.discounts = {x: 2 ** -(n * _GOLDEN_RATIO % 1) for x, n in zip(self.nodes, depths)}
        # The work of any other node is done once in any case.
        self.forward = self.results | {x for x in self.nodes if writes(x) and x not in backward}
        for node in reversed(self.nodes):
            if node in self.forward:
                self.forward.update(node.all_input_nodes)
        self.forward |= {x for x, first in repeats(self.nodes).items() if first in self.forward}

    def describe(self) -> str:
        """All that the choice of what to save depends on, for the cache."""
        own = (f"{x in self.exposed}{x in self.backward}{_describe(x)}" for x in self.nodes)
        bodies = (x.graph for x in self.joint.modules() if isinstance(x, GraphModule))
        inner = (_describe(node) for graph in islice(bodies, 1, None) for node in graph.nodes)
        return "\n".join([str(self.output_count), repr(self.machine), *own, *inner])

    def is_copied(self, node: Node) -> bool:
        return base_of(node) in self.exposed

    def counted(self, saved: Sequence[Node]) -> list[Node]:
        """Those that a budget counts: all but the inputs that are saved as they are."""
        return [x for x in saved if x.op != "placeholder" or self.is_copied(x)]

    def _may_repeat(self, node: Node) -> bool:
        # `as_strided` addresses its base's memory, which a copy may lay out otherwise.
        is_addressed = node.target is aten.as_strided.default and self.is_copied(node)
        return _may_repeat(node) and not is_addressed

    def _redo(self, node: Node) -> int:
        if node not in self.forward or _is_checkpointed(node):
            return 0
        saving_a_byte = cycles(Work(bytes=2), self.machine)  # a store and a load
        return math.ceil(_RESOLUTION * (cycles(_work(node), self.machine) / saving_a_byte))

    def _saving_cost(self, node: Node) -> Callable[[float], int]:
        """As a function of the price of a byte."""
        is_free = node.op == "get_attr" or (_is_read_through(node) and self._may_repeat(node))
        if is_free or isinstance(fake(node), list | tuple):
            return lambda price: _NEVER
        if node.op == "placeholder" and not self.is_copied(node):
            return lambda price: 0
        if _is_checkpointed(node) and _may_repeat(node) and _stays_inside(node):
            return lambda price: _LAST_RESORT
        is_in_memory = _is_stored(node) or _is_product(node) or node in self.results
        least = _FUSED_SAVE if not is_in_memory or self.is_copied(node) else 1
        size, discount = _RESOLUTION * _bytes(node), self.discounts[node]
        ties = 1 + (node not in self.forward)
        return lambda price: int(size * max(price * discount, least)) + ties

    def _made_from(self, node: Node) -> list[Node] | None:
        return node.all_input_nodes if self._may_repeat(node) else None

    def saved(self, price: float) -> list[Node]:
        made_from, saving_cost, redo = self._rules
        cost = lambda node: saving_cost(node)(price)
        kept = set(cheapest_to_keep(self.needed, made_from, cost, redo=redo))
        return [node for node in self.nodes if node in kept]

    def split(self, saved: Sequence[Node]) -> tuple[GraphModule, GraphModule]:
        forward, backward = partitioners._extract_fwd_bwd_modules(
            self.joint,
            [node for node in saved if not is_number(node)],
            list(filter(is_number, saved)),
            num_fwd_outputs=self.output_count,
        )
        move_up_derivatives(forward.graph)
        mark_saved(forward, self.output_count, {x.name for x in saved if self.is_copied(x)})
        _sink(backward)
        _hoist(forward, {node.name for node in self.forward})
        if self.channels:
            save_channels_last(forward, backward, self.output_count, self.channels)
        return forward, backward


def _describe(node: Node) -> str:
    def spell(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return f"{x}={likely_size(x, -1)}" if isinstance(x, torch.SymInt) else x
        strides = x.stride() if x.layout == torch.strided else ()
        return x.dtype, x.device, x.layout, *map(spell, (*x.shape, *strides))

    marks = [node.meta.get(key) for key in ("recompute", "ac_graph_id", "partitioner_tag")]
    likes = [*map(spell, tensors_of(node) or [fake(node)])]
    target = node._pretty_print_target(node.target)
    return f"{node.name}={node.op} {target}{node.args}{node.kwargs}{likes}{marks}"


def _hoist(forward: GraphModule, own: Collection[str]) -> None:
    """Moves elementwise work that is done only to be saved, such as a ReLU's mask, to its inputs.

    It comes from the end of the joint graph, from where it could not fuse with their kernel.
    """
    for node in list(forward.graph.nodes):
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not writes(node)
        last = max(node.all_input_nodes, default=None)
        if is_pointwise and node.name not in own and last and last.op == "call_function":
            last.append(node)
    forward.recompile()


def _sink(backward: GraphModule) -> None:
    """Moves what is computed again, which comes before all gradients, down to its first use."""
    nodes: list[Node] = list(backward.graph.nodes)
    position = {node: at for at, node in enumerate(nodes)}
    start = min((position[user] for x in filter(is_gradient, nodes) for user in x.users), default=0)
    waiting = {node for node in nodes[:start] if node.op != "placeholder"}

    def take_inputs(node: Node) -> list[Node]:
        found = [node]
        for each in found:
            inputs = waiting.intersection(each.all_input_nodes)
            waiting.difference_update(inputs)
            found += inputs
        return sorted(found[1:], key=position.__getitem__)

    for node in nodes[:start]:
        if writes(node) or not node.users:  # it stays for its effect, and so do its inputs
            waiting.discard(node)
            take_inputs(node)
    for node in nodes[start:]:
        for each in take_inputs(node):
            node.prepend(each)
    backward.recompile()


def _is_checkpointed(node: Node) -> bool:
    return partitioners.must_recompute(node)


def _stays_inside(node: Node) -> bool:
    """Whether no later checkpoint region starts from this value."""
    region = node.meta.get("ac_graph_id")
    return all(
        user.meta.get("ac_graph_id") == region for user in node.users if _is_checkpointed(user)
    )


def _may_repeat(node: Node) -> bool:
    """Only our own ops are known to give the same result twice."""
    if node.op == "get_attr" or is_view(node):
        return True
    if node.target is operator.getitem:
        return _may_repeat(node.all_input_nodes[0])
    is_pinned = node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE
    return rule_for(node.target) is not None and not (is_pinned or writes(node))
