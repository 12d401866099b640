"""Times Shoal's ways of passing tensors between processes against torch's own."""

import argparse
import statistics
import time

import torch
import torch.multiprocessing
from torch.utils.data import DataLoader, Dataset

import shoal
import shoal.multiprocessing

WARM_UP = 100


def produce(queue, finished, count, elements):
    for index in range(WARM_UP + count):
        queue.put(torch.full((elements,), float(index)))
    finished.wait()


def queue_microseconds(multiprocessing, count, elements):
    """The time for each new private tensor that a child sends and its parent reads."""
    context = multiprocessing.get_context("fork")
    queue, finished = context.Queue(64), context.Event()
    child = context.Process(target=produce, args=(queue, finished, count, elements))
    child.start()
    for index in range(WARM_UP + count):
        if index == WARM_UP:
            start = time.perf_counter()
        if queue.get()[-1].item() != index:
            raise AssertionError(f"tensor {index} arrived with the wrong value")
    elapsed = time.perf_counter() - start
    finished.set()
    child.join()
    return elapsed / count * 1e6


class Samples(Dataset):
    def __init__(self, length, shape):
        self.length = length
        self.sample = torch.ones(shape)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample, index


def loader_microseconds(collate, batches, batch_size, shape):
    """The time for each batch of an epoch, with the start and the end of two workers."""
    dataset = Samples(batches * batch_size, shape)
    loader = DataLoader(
        dataset, batch_size, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    start = time.perf_counter()
    for index, (samples, labels) in enumerate(loader):
        if samples.sum() != samples.numel() or labels[0] != index * batch_size:
            raise AssertionError(f"batch {index} arrived with the wrong values")
    return (time.perf_counter() - start) / batches * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)

    queues = (torch.multiprocessing, shoal.multiprocessing)
    collates = (torch.utils.data.default_collate, shoal.collate)
    cases = {
        "queue, 4 KiB tensors": (queue_microseconds, queues, (2000, 1024)),
        "queue, 1 MiB tensors": (queue_microseconds, queues, (200, 1 << 18)),
        "DataLoader, 16 KiB batches": (loader_microseconds, collates, (300, 32, (128,))),
        "DataLoader, 12 MiB batches": (loader_microseconds, collates, (40, 16, (3, 256, 256))),
    }
    print(f"{'median us for each item':28}{'torch':>10}{'shoal':>10}{'speed-up':>10}")
    for name, (measure, sides, arguments) in cases.items():
        # The sides take turns, so that a busy moment slows both.
        times = [[measure(side, *arguments) for side in sides] for _ in range(rounds)]
        theirs, ours = map(statistics.median, zip(*times, strict=True))
        print(f"{name:28}{theirs:10.1f}{ours:10.1f}{theirs / ours:9.1f}x", flush=True)


if __name__ == "__main__":
    main()
