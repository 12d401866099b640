"""One rank of a torchrun job: DDP and FSDP2 must learn what a single process learns."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal  # noqa: F401


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 601), torch.nn.Tanh(), torch.nn.Linear(601, 64))


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        batch = torch.randn(12, 64, generator=torch.Generator().manual_seed(step))[rows]
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


dist.init_process_group("shoal")
own_rows = slice(dist.get_rank(), None, dist.get_world_size())
expected = train(new_model(), slice(None))
torch.testing.assert_close(train(DistributedDataParallel(new_model()), own_rows), expected)
sharded = fully_shard(new_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
torch.testing.assert_close([p.full_tensor() for p in train(sharded, own_rows)], expected)
routes = {row[1] for row in dist.group.WORLD._get_backend(torch.device("cpu")).traffic()}
print(f"trained by {' and '.join(routes)}\n", end="")
# The group is left undestroyed, as many programs leave it.
