"""Finds what would run in PyTorch, without tracing or compiling: a small part of the work.

A call runs eagerly, forward and backward, under a dispatch mode that decomposes each op as the
back end does and then traces its rule. No numbers are compared. What Dynamo cannot trace is seen
only as far as it reads a tensor's elements. The calls that the back end replaces before autograd
are not seen at all, so `index_fill` and `index_put` seem to fall back.
"""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from backlit.frontend.tracing import Spec, trace_module
from backlit.interop.torch import decompositions, segment, steps
from backlit.interop.torch.nodes import ADDRESSING, Memory
from backlit.interop.torch.rules.table import Unsupported, element, rule_for

from .compare import tensors_in

aten = torch.ops.aten
_UNSEEN = {*steps._BOOKKEEPING, aten.lift_fresh.default, aten._assert_tensor_metadata.default}


def _functional(op):
    """The op that functionalization puts in the place of one that writes its first argument."""
    name = op._schema.name.split("::")[1]
    arguments = lambda each: [x.name for x in each._schema.arguments]
    for other in (f"{name.removesuffix('_')}_functional", name.removesuffix("_")):
        for overload in getattr(getattr(aten, other, None), "overloads", list)():
            twin = getattr(getattr(aten, other), overload)
            is_alike = [x.type for x in twin._schema.arguments] == [
                x.type for x in op._schema.arguments
            ]
            if is_alike and arguments(twin) == arguments(op) and not twin._schema.is_mutable:
                return twin
    return None


class Survey(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.left, self.faults, self._seen = set(), [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags or op in _UNSEEN:
            return op(*args, **kwargs)
        if op._schema.is_mutable and (twin := _functional(op)):
            self.__torch_dispatch__(twin, types, args, kwargs)
            return op(*args, **kwargs)
        for decompose in filter(None, [decompositions._TABLE.get(op), op.decompose]):
            with self:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        key = op, *((x.shape, x.dtype) if torch.is_tensor(x) else repr(x) for x in leaves)
        if key not in self._seen:
            self._seen.add(key)
            self._translate(op, leaves, structure, result)
        return result

    def _translate(self, op, leaves, structure, result):
        def apply(*traced):
            rest = iter(traced)
            args, options = structure.unflatten(
                [next(rest) if torch.is_tensor(x) else x for x in leaves]
            )
            if op in ADDRESSING:
                options = {**options, "base": self._memory_of(tensors[0])}
            segment.translate(op, result, args, options)

        tensors = tensors_in(leaves)
        try:
            if op in ADDRESSING and op.is_view and self._memory_of(tensors[0]).offset is None:
                return  # a view of an input is no work
            if rule_for(op) is None or op._schema.is_mutable or not tensors_in(result):
                raise Unsupported("")
            trace_module(apply, [Spec(tuple(x.shape), element(x.dtype)) for x in tensors])
        except Unsupported as error:
            self.left.add(f"{op} {error}".strip())
        except Exception as error:
            self.faults.append(f"{op}: {error!r}")

    def _memory_of(self, x):
        storage = x.untyped_storage()
        if storage.data_ptr() in self._inputs:
            return Memory(x, None, False)
        return Memory(x, x.storage_offset(), storage.nbytes() == x.nbytes)

    def run(self, call):
        strided = (x for x in call.state() if x.layout == torch.strided)
        self._inputs = {x.untyped_storage().data_ptr() for x in strided}
        with enable_python_dispatcher(), self:
            results = call.function(*call.args, **call.kwargs)
            outputs = [y for y in tensors_in(results) if y.requires_grad]
            if outputs:
                torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
