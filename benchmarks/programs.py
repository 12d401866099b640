"""Times whole programs on Shoal and on Gloo, in interleaved rounds.

The share of time spent communicating is what a step loses against the same step on torch's `fake`
backend, whose collectives do nothing.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")

from shoal._cli.measure import best_seconds
from shoal.testing import spawn

BACKENDS = ["shoal", "gloo", "fake"]
WIDTH, HEADS, LAYERS, TOKENS = 256, 4, 4, 64


def transformer():
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0) for _ in range(LAYERS))
    return nn.Sequential(*layers)


def training_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    tokens = torch.randn(TOKENS, 2, WIDTH)

    def step():
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    return step


def ddp(group):
    model = DistributedDataParallel(transformer(), process_group=group, init_sync=False)
    if dist.get_backend(group) == "fake":  # Its futures hold no tensors for DDP to use.
        model.register_comm_hook(None, noop_hook)
    return training_step(model)


def fsdp2(group):
    model = transformer()
    for module in (*model, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    return training_step(model)


def decoding(group):
    """One token, with each layer's heads and hidden units split among the ranks."""
    width = WIDTH // group.size()
    shapes = [(WIDTH, 3 * width), (width, WIDTH), (WIDTH, 4 * width), (4 * width, WIDTH)]
    layers = [[torch.randn(shape) / WIDTH for shape in shapes] for _ in range(LAYERS)]
    keys, values = torch.randn(2, TOKENS, width)

    def summed(x):
        dist.all_reduce(x, group=group)
        return x

    @torch.inference_mode()
    def step():
        x = torch.ones(1, WIDTH)
        for project, merge, widen, narrow in layers:
            query = (x @ project)[:, :width]
            x = x + summed((query @ keys.T).softmax(-1) @ values @ merge)
            x = x + summed((x @ widen).relu() @ narrow)

    return step


PROGRAMS = {"DDP step": (ddp, 3), "FSDP2 step": (fsdp2, 3), "decoding a token": (decoding, 30)}


def measure(_rank, rounds):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    best = {}
    for name, (make, repeats) in PROGRAMS.items():
        best[name] = best_seconds([make(group) for group in groups], rounds, repeats)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{'':18}{'Shoal':>12}{'Gloo':>12}{'speed-up':>10}   communicating (Shoal, Gloo)")
    for name, (ours, gloo, alone) in spawn(measure, options.ranks, options.rounds)[0].items():
        shares = f"{1 - alone / ours:4.0%}, {1 - alone / gloo:4.0%}"
        print(f"{name:18}{ours * 1e3:9.2f} ms{gloo * 1e3:9.2f} ms{gloo / ours:10.2f}   {shares}")


if __name__ == "__main__":
    main()
