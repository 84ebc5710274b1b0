"""The graphs of the stand-in driver, with the documented rules for conditional nodes.

A handle is made for a graph, and belongs to exactly one conditional node, in that graph or in one
inside it. A body is owned by its node, and cannot be instantiated. A graph that has conditional
nodes has one instantiation at a time. Nodes are ordered by their dependencies alone.
"""

import ctypes
import weakref
from functools import partial

from backlit.runtime.cuda.simulator.conditionals import run_graph


class Node:
    def __init__(self, graph, after, action=None):
        self.graph, self.action, self.body = graph, action, None
        self.depth = 1 + max((node.depth for node in after), default=0)
        graph.nodes.append(self)

    def compiled(self):
        if self.body is None:
            return self.action
        return partial(self.condition.run, self.body.actions(), self.repeats)


class Graph:
    def __init__(self, parent=None):
        self.parent, self.nodes = parent, []
        self.conditions, self.used = {}, set()  # by their handles
        self.instance = lambda: None

    def add_conditional(self, handle, repeats, after):
        """None if the handle cannot be used here."""
        owner = self
        while owner is not None and handle not in owner.conditions:
            owner = owner.parent
        if owner is None or handle in owner.used:
            return None
        owner.used.add(handle)
        node = Node(self, after)
        node.condition, node.repeats, node.body = owner.conditions[handle], repeats, Graph(self)
        node.bodies = ctypes.c_uint64()  # the array that the caller is shown
        return node

    def family(self):
        """It, and all bodies inside it."""
        return [self, *(each for node in self.nodes if node.body for each in node.body.family())]

    def can_instantiate(self):
        is_complete = all(each.used == set(each.conditions) for each in self.family())
        return is_complete and not self.parent and not (self.family()[1:] and self.instance())

    def actions(self):
        """Of nodes that nothing orders, the later runs first, so that a missing edge shows."""
        latest_first = self.nodes[::-1]
        return [node.compiled() for node in sorted(latest_first, key=lambda node: node.depth)]


class GraphExec:
    def __init__(self, graph):
        conditions = [x for each in graph.family() for x in each.conditions.values()]
        self.run = partial(run_graph, graph.actions(), conditions)
        graph.instance = weakref.ref(self)


class Capture:
    """A stream's launches become a chain of nodes, which starts after `last`."""

    def __init__(self, graph, last):
        self.graph, self.last = graph, last

    def append(self, action):
        self.last = [Node(self.graph, self.last, action)]
