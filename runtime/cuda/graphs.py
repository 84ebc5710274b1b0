"""Builds a CUDA graph with cuda-bindings: launches are captured, and conditional nodes added."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .driver import Conditional, KernelLaunch, checked


@dataclass(frozen=True)
class GraphBuilder:
    api: Any
    context: int
    capturing: Any  # a stream of PyCUDA's
    launch: Callable[[KernelLaunch, Any], None]

    def instantiate(
        self, nodes: Sequence[KernelLaunch | Conditional], stream: int
    ) -> Callable[[], None]:
        """A function that queues the graph on `stream`."""
        api, launches = self.api, [node for node in nodes if isinstance(node, KernelLaunch)]
        # A plain graph needs nothing that came with CUDA 12.4.
        is_plain = len(launches) == len(nodes) and not any(x.is_cooperative for x in launches)
        graph = self._capture_anew(launches) if is_plain else checked(api.cuGraphCreate(0))
        try:
            if not is_plain:
                self._fill(graph, nodes)
            executable = checked(api.cuGraphInstantiate(graph, 0))
        except BaseException:
            api.cuGraphDestroy(graph)
            raise
        target = api.CUstream(stream)

        def replay() -> None:
            checked(api.cuGraphLaunch(executable, target))

        # The handles of its conditions belong to the graph, which so stays as long as they do.
        weakref.finalize(replay, _destroy, api, executable, graph).atexit = False
        return replay

    def _fill(self, graph: Any, nodes: Sequence[KernelLaunch | Conditional]) -> None:
        """Adds `nodes` as a chain, in which each depends on the one before."""
        last: list[Any] = []
        for _, group in itertools.groupby(nodes, type):
            run = list(group)
            if launches := [node for node in run if isinstance(node, KernelLaunch)]:
                last = self._capture(graph, last, launches)
            for node in run:
                if isinstance(node, Conditional):
                    last = [self._add_conditional(graph, last, node)]

    @property
    def _mode(self) -> Any:
        return self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def _newest(self, name: str, suffix: str) -> Any:
        """A function that has `suffix` in cuda-bindings 12, and has lost it in 13."""
        return getattr(self.api, name + suffix, None) or getattr(self.api, name)

    def _edges(self, after: list[Any]) -> tuple[list[Any], list[Any], int]:
        """Dependencies of the default kind, which cuda-bindings 12 wants spelled out."""
        return after, [self.api.CUgraphEdgeData() for _ in after], len(after)

    def _capture_anew(self, launches: Iterable[KernelLaunch]) -> Any:
        checked(self.api.cuStreamBeginCapture(self.capturing.handle, self._mode))
        try:
            for launch in launches:
                self.launch(launch, self.capturing)
        finally:
            captured = self.api.cuStreamEndCapture(self.capturing.handle)
        return checked(captured)

    def _capture(self, graph: Any, after: list[Any], launches: Iterable[KernelLaunch]) -> list[Any]:
        api, stream, cooperative = self.api, self.capturing.handle, list[Any]()
        checked(api.cuStreamBeginCaptureToGraph(stream, graph, *self._edges(after), self._mode))
        try:
            for launch in launches:
                self.launch(launch, self.capturing)
                if launch.is_cooperative:
                    cooperative += self._last_captured()
            last = self._last_captured()
        finally:
            ended = api.cuStreamEndCapture(stream)
        checked(ended)
        for node in cooperative:  # PyCUDA cannot launch a kernel that way
            value = api.CUkernelNodeAttrValue()
            value.cooperative = 1
            attribute = api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            checked(api.cuGraphKernelNodeSetAttribute(node, attribute, value))
        return last

    def _last_captured(self) -> list[Any]:
        checked(found := self._newest("cuStreamGetCaptureInfo", "_v3")(self.capturing.handle))
        _, _, _, _, last, *_ = found
        return [self.api.CUgraphNode(int(node)) for node in last]  # the array is the capture's

    def _add_conditional(self, graph: Any, after: list[Any], node: Conditional) -> Any:
        api, context = self.api, self.api.CUcontext(self.context)
        # It gets no default: a kernel sets it each time before the node runs.
        handle = checked(api.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        node.handle = int(handle)
        kinds, parameters = api.CUgraphConditionalNodeType, api.CUgraphNodeParams()
        parameters.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        fields = parameters.conditional
        fields.handle, fields.size, fields.ctx = handle, 1, context
        fields.type = (
            kinds.CU_GRAPH_COND_TYPE_WHILE if node.repeats else kinds.CU_GRAPH_COND_TYPE_IF
        )
        add = self._newest("cuGraphAddNode", "_v2")
        added = checked(add(graph, *self._edges(after), parameters))
        self._fill(parameters.conditional.phGraph_out[0], node.body)
        return added


def _destroy(api: Any, executable: Any, graph: Any) -> None:
    api.cuGraphExecDestroy(executable)
    api.cuGraphDestroy(graph)
