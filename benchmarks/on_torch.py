"""The workloads in PyTorch, "eager" or under torch.compile, with its fused kernels."""

import functools
import itertools

import optree
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from plain import PlainLayers
from workloads import ADAMW, LAMB, Lamb, Matmul, Recurrent


class Layers(PlainLayers):
    embedding = staticmethod(F.embedding)
    sigmoid = staticmethod(torch.sigmoid)

    def __init__(self):
        checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
        super().__init__(torch, None, lambda function: functools.partial(checkpoint, function))

    def widen(self, x):
        return x.float()

    def split(self, x, parts):
        return x.chunk(parts, dim=-1)

    def linear(self, x, weight, bias):
        return F.linear(x, weight.T, bias)

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def layer_norm(self, x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    def softmax(self, x):
        return F.softmax(x, dim=-1)

    def cross_entropy(self, logits, labels):
        return F.cross_entropy(logits.float(), labels)

    def causal_attention(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def sweep(self, kind, p, state, xs):
        outputs = []
        for from_x in self.project(p, "ih", xs).unbind():
            state, output = self.cell(kind, p, state, from_x)
            outputs.append(output)
        return torch.stack(outputs)


def to_tensors(tree, device):
    convert = lambda x: torch.tensor(
        x, device=device, dtype=torch.long if x.dtype == "i4" else None
    )
    return optree.tree_map(convert, tree)


def build(workload, variant, device):
    compiled = torch.compile if variant == "compile" else lambda function: function
    params, inputs = to_tensors(workload.data(), device)
    if isinstance(workload, Matmul):
        return functools.partial(compiled(workload.product), *inputs)
    if isinstance(workload, Lamb):
        return _lamb(workload, params, *inputs, variant == "compile")

    def narrow(tree):
        cast = lambda x: x.bfloat16() if x.is_floating_point() else x
        return optree.tree_map(cast, tree) if workload.half else tree

    nn, inputs = Layers(), narrow(inputs)
    if isinstance(workload, Recurrent) and workload.cell != "lnlstm":
        kind = torch.nn.GRU if workload.cell == "gru" else torch.nn.LSTM
        module = kind(workload.width, workload.width, workload.layers)
        module.load_state_dict(params)
        module.to(device, inputs[0].dtype).flatten_parameters()
        params, nn.recurrent = dict(module.named_parameters()), lambda _, __, x: module(x)[0]
    elif isinstance(workload, Recurrent):  # unrolled, the loop would compile for many minutes
        nn.cell, compiled = compiled(nn.cell), lambda function: function
    leaves, structure = optree.tree_flatten(params)
    for leaf in leaves:
        leaf.requires_grad_()
    loss = compiled(lambda: workload.loss(nn, narrow(structure.unflatten(leaves)), *inputs))

    def gradient():
        value = loss()
        return value, torch.autograd.grad(value, leaves)

    if not workload.trains:
        return gradient
    optimizer = adamw(leaves)

    def train():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value

    return train


def adamw(leaves):
    lr, beta1, beta2, eps, weight_decay = ADAMW.values()
    return torch.optim.AdamW(leaves, lr, (beta1, beta2), eps, weight_decay, fused=True)


def _lamb(workload, params, grads, compiles):
    """PyTorch has no LAMB. On a CPU, a tensor at a time keeps each in cache; a GPU needs lists."""
    lr, beta1, beta2, eps, weight_decay = LAMB.values()
    ms, vs = ([torch.zeros_like(w) for w in params] for _ in range(2))
    step = torch.zeros((), device=params[0].device)

    def move(ws, gs, ms, vs):
        torch._foreach_lerp_(ms, gs, 1 - beta1)
        torch._foreach_mul_(vs, beta2)
        torch._foreach_addcmul_(vs, gs, gs, 1 - beta2)
        roots = torch._foreach_div(vs, 1 - beta2**step)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, eps)
        us = torch._foreach_div(ms, 1 - beta1**step)
        torch._foreach_div_(us, roots)
        torch._foreach_add_(us, ws, alpha=weight_decay)
        r1, r2 = (torch.stack(torch._foreach_norm(each)) for each in (ws, us))
        torch._foreach_mul_(us, (lr * torch.where((r1 == 0) | (r2 == 0), 1, r1 / r2)).unbind())
        torch._foreach_sub_(ws, us)

    def move_all(*lists):
        if step.is_cuda:
            move(*lists)
        else:
            for row in zip(*lists):
                move(*[[tensor] for tensor in row])

    # Every layer has the same shapes. All of them in one graph would compile for many minutes.
    size = len(params) // (workload.layers if compiles else 1)
    groups = [[x[n : n + size] for x in (params, grads, ms, vs)] for n in range(0, len(ms), size)]
    move_group = torch.compile(move_all, dynamic=False) if compiles else move_all

    def update():
        step.add_(1)
        for group in groups:
            move_group(*group)
        return params[0][0].clone()

    return update


def wait(result):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def to_numpy(result):
    return [leaf.detach().double().cpu().numpy() for leaf in optree.tree_leaves(result)]


def working_bytes(step):
    """The peak of the tensors that a step allocates on the CPU, less those that it returns."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = max(itertools.accumulate(change for _, change in changes))
    return peak - sum(leaf.nbytes for leaf in optree.tree_leaves(result))
