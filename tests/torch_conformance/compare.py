"""Runs calls eagerly and compiled, forward and backward, and says where they differ."""

import copy
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from backlit.interop.torch import backend

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-9}
"""Of the largest element. Integers and booleans must be equal."""


@dataclass
class Call:
    """`function(*args, **kwargs)`. The function may be a module."""

    function: object
    args: tuple
    kwargs: dict = field(default_factory=dict)
    has_values: bool = True
    """False where the elements are random or undefined. Types and strides are still compared."""
    is_random: bool = False

    def fresh(self, convert=lambda x: x):
        """A copy that shares no tensor with this call."""

        def renew(x):
            twin = copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone()
            return convert(twin).requires_grad_(x.requires_grad)

        function = self.function
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function)._apply(convert)
        args, kwargs = tree_map_only(torch.Tensor, renew, (self.args, self.kwargs))
        return Call(function, args, kwargs, self.has_values)

    def state(self):
        held = self.function.state_dict(keep_vars=True) if hasattr(self.function, "_apply") else {}
        return tensors_in((self.args, self.kwargs, dict(held)))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _call_all(calls):
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def observe(calls, compile=lambda function: function):
    """For each call: its results, its inputs afterwards, and their gradients."""
    calls = [call.fresh() for call in calls]
    torch.manual_seed(0)
    all_results = compile(_call_all)([(call.function, call.args, call.kwargs) for call in calls])
    outputs, seeds = [], []
    for results in all_results:
        generator = torch.Generator().manual_seed(0)
        for y in tensors_in(results):
            if y.requires_grad and y.layout == torch.strided:
                outputs.append(y)
                # Multiples of 1/8 are the same in every type.
                seeds.append((torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y.dtype))
    torch.autograd.backward(outputs, seeds) if outputs else None
    return [
        {
            "result": tree_leaves(results),
            "input": call.state(),
            "gradient": [x.grad for x in call.state() if x.is_leaf],
        }
        for call, results in zip(calls, all_results)
    ]


def in_f64(call):
    """What `observe` sees with f64 in place of each float type, or None if that fails."""
    try:
        return observe([call.fresh(lambda x: x.double() if x.is_floating_point() else x)])[0]
    except Exception:
        return None


def compiler(name, target, notes, **settings):
    """A stand-in for `torch.compile`, which adds to `notes` what backlit left to PyTorch."""
    budget = settings.pop("memory_budget", None)
    if name == "backlit":
        settings |= {"backend": backend, "options": {"target": target, "memory_budget": budget}}
    else:
        settings |= {"backend": name}
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "backlit cannot compile")
    warnings.filterwarnings("error", "backlit met an internal error")
    warnings.showwarning = lambda message, *_: notes.append(str(message))
    torch.compiler.reset()
    return lambda function: torch.compile(function, **settings)


def difference(ours, eager, has_values=True, exact=lambda: None):
    """The first way in which two observations differ, or None.

    Where the floats differ, ours still pass if they are about as near to `exact()` as eager's are.
    """
    for kind, theirs in eager.items():
        if len(ours[kind]) != len(theirs):
            return f"{len(ours[kind])} of kind {kind}, not {len(theirs)}"
        for at, (x, y) in enumerate(zip(ours[kind], theirs)):
            problem = _form(x, y)
            if not problem and has_values and not _is_near(x, y, y):
                truth = exact()
                if not (truth and _is_as_near(x, y, truth[kind][at])):
                    problem = f"is {x}, not {y}"
            if problem:
                return f"{kind} {at} {problem}"
    return None


def _form(x, y):
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return None if type(x) is type(y) else f"is {type(x).__name__}, not {type(y).__name__}"
    for name in ("dtype", "shape", "layout", "requires_grad"):
        if getattr(x, name) != getattr(y, name):
            return f"has the {name} {getattr(x, name)}, not {getattr(y, name)}"
    if x.layout != torch.strided or not x.numel():
        return None
    # The stride of an axis of one element addresses nothing.
    if any(size > 1 and a != b for size, a, b in zip(x.shape, x.stride(), y.stride())):
        return f"of shape {list(x.shape)} has the strides {x.stride()}, not {y.stride()}"
    if y.untyped_storage().resizable() and not x.untyped_storage().resizable():
        return "cannot be resized"
    return None


def _elements(x):
    x = torch.as_tensor(x).detach().to_dense().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def _is_near(x, y, like, slack=0.0):
    if not isinstance(y, torch.Tensor | float | complex):
        return x == y
    x, y, dtype = _elements(x), _elements(y), _elements(like).dtype
    if dtype not in TOLERANCES or not y.numel():
        return torch.equal(x, y)
    x, y = x.double(), y.double()
    # A difference of large numbers may be small, so the scale is at least that of the inputs: 1.
    allowed = TOLERANCES[dtype] * max(y.nan_to_num(0, 0, 0).abs().max().item(), 1) + slack
    return torch.allclose(x, y, rtol=0, atol=allowed, equal_nan=True)


def _is_as_near(x, y, truth):
    if not isinstance(truth, torch.Tensor) or truth.shape != y.shape or not y.is_floating_point():
        return False
    error = (_elements(y).double() - _elements(truth)).nan_to_num(0, 0, 0).abs().max().item()
    return _is_near(x, truth, y, 3 * error)
