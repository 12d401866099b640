"""A small training job, and the same job in one process to compare it with."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS = 4
BATCH = 12


def make_model():
    torch.manual_seed(0)
    # Sizes that no rank count divides.
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))


def batch(step, share=slice(None)):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(BATCH, 7, generator=generator)
    return inputs[share], torch.randn(BATCH, 5, generator=generator)[share]


def backward(model, step, share=slice(None)):
    inputs, targets = batch(step, share)
    nn.functional.mse_loss(model(inputs), targets).backward()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(model, share=slice(None), optimizer=None):
    optimizer = optimizer or sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(model, step, share)
        optimizer.step()
    return model


def assert_same_weights(model, reference, **tolerance):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(reference.parameters()), **tolerance)
