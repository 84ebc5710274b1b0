"""Min-cut rematerialization: what to keep and what to compute again, by Dinic's maximum flow."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)

NEVER = 1 << 70
"""The cost of what must not be kept."""

_SOURCE, _SINK = 0, 1
_UNBOUNDED = 1 << 100


def cheapest_to_keep(
    needed: Iterable[Node],
    made_from: Callable[[Node], Sequence[Node] | None],
    cost: Callable[[Node], int],
    redo: Callable[[Node], int] = lambda node: 0,
) -> list[Node]:
    """The set of least total cost from which all of `needed` can be had.

    `made_from(node)` lists what it takes to compute `node` again, or is None where that is not
    allowed, and `redo(node)` is what that adds to the cost. Of several cheapest sets, this gives
    the one that leaves the least to compute.
    """
    network = _Network()
    entry: dict[Node, int] = {}  # a node is the edge from vertex `entry` to vertex `entry + 1`
    pending: list[Node] = []

    def exit_of(node: Node) -> int:
        if node not in entry:
            entry[node] = network.add_vertex()
            network.add_edge(entry[node], network.add_vertex(), cost(node))
            pending.append(node)
        return entry[node] + 1

    for node in needed:
        network.add_edge(exit_of(node), _SINK, _UNBOUNDED)
    while pending:
        node = pending.pop()
        inputs = made_from(node) if cost(node) else None
        for start in [_SOURCE] if inputs is None else map(exit_of, inputs):
            network.add_edge(start, entry[node], _UNBOUNDED)
        if inputs is not None and (price := redo(node)):
            network.add_edge(_SOURCE, entry[node], price)

    while _SOURCE in (distance := network.distances_to_sink()):
        network.saturate(distance)
    return [node for node, at in entry.items() if at + 1 in distance and at not in distance]


class _Network:
    """The residual network of Dinic's algorithm. Edge `e ^ 1` is the reverse of edge `e`."""

    def __init__(self) -> None:
        self.edges: list[list[int]] = [[], []]
        self.head: list[int] = []
        self.room: list[int] = []

    def add_vertex(self) -> int:
        self.edges.append([])
        return len(self.edges) - 1

    def add_edge(self, tail: int, head: int, capacity: int) -> None:
        self.edges[tail].append(len(self.head))
        self.edges[head].append(len(self.head) + 1)
        self.head += (head, tail)
        self.room += (capacity, 0)

    def distances_to_sink(self) -> dict[int, int]:
        distance, queue = {_SINK: 0}, [_SINK]
        edges, head, room = self.edges, self.head, self.room
        for vertex in queue:
            farther = distance[vertex] + 1
            for edge in edges[vertex]:
                if room[edge ^ 1] and (tail := head[edge]) not in distance:
                    distance[tail] = farther
                    queue.append(tail)
        return distance

    def saturate(self, distance: dict[int, int]) -> None:
        """Sends flow along paths that come a step nearer the sink with every edge but the first."""
        tried = [0] * len(self.edges)
        path: list[int] = []
        while True:
            vertex = self.head[path[-1]] if path else _SOURCE
            if vertex == _SINK:
                flow = min(self.room[edge] for edge in path)
                for edge in path:
                    self.room[edge] -= flow
                    self.room[edge ^ 1] += flow
                path.clear()
            elif tried[vertex] < len(self.edges[vertex]):
                edge = self.edges[vertex][tried[vertex]]
                head = self.head[edge]
                nearer = vertex == _SOURCE or distance.get(head) == distance[vertex] - 1
                if self.room[edge] and nearer and head in distance and head != _SOURCE:
                    path.append(edge)
                else:
                    tried[vertex] += 1
            elif path:
                tried[self.head[path.pop() ^ 1]] += 1
            else:
                return
