"""Under `torchrun`: trains with DistributedDataParallel, eagerly and compiled, and compares."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Model(nn.Module):
    """Over a bucket of weights, so that Dynamo cuts the graph, as it does for any real model."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(16, 600, bias=False), nn.BatchNorm1d(600), nn.GELU())
        self.second, self.last = nn.Linear(600, 600), nn.Linear(600, 4)

    def forward(self, x):
        return self.last(self.second(self.first(x)).tanh())


def losses(model, prepare):
    shared = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
    optimizer, run = torch.optim.SGD(shared.parameters(), 0.01, momentum=0.9), prepare(shared)
    batches, found = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(5):
        x = torch.randn(8, 16, generator=batches)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run(x), x[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found), shared.state_dict()


if __name__ == "__main__":
    warnings.filterwarnings("error", "backlit")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model()
    compiled = losses(model, lambda shared: torch.compile(shared, backend="backlit"))
    torch.testing.assert_close(compiled, losses(model, lambda shared: shared))
    graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"]
    print(f"rank {dist.get_rank()} agrees in {graphs} graphs\n", end="", flush=True)
    dist.destroy_process_group()
