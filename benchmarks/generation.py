"""Times tensor-parallel text generation with transformers, on Gloo and on Shoal.

Two jobs load the model, one with SHOAL_REPLACE_GLOO set and one without. They then take turns to
generate the same tokens. Each one's best and median turns are printed. A rank uses one thread.
"""

import argparse
import multiprocessing
import os
import socket

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, DistributedConfig  # noqa: E402

import shoal  # noqa: E402
from shoal._cli.measure import mean_seconds  # noqa: E402

PROMPT = "The fastest way to move data between two processes on one machine is"


def serve(rank, port, options, pipe):
    """One rank, which generates once for each True that it receives."""
    os.environ["LOCAL_RANK"] = str(rank)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=options.ranks)
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=torch.float32,
        distributed_config=DistributedConfig(tp_size=options.ranks),
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    lengths = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    greedy = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    outputs = []

    def generate():
        outputs.append(model.generate(**prompt, **lengths, **greedy))

    while pipe.recv():
        seconds = mean_seconds(generate, 1)
        pipe.send((seconds, tokenizer.decode(outputs.pop()[0]), bool(shoal.stats()["operations"])))
    dist.destroy_process_group()


class Job:
    """Ranks that sleep between their turns."""

    def __init__(self, options, on_shoal):
        self.on_shoal = on_shoal
        os.environ["SHOAL_REPLACE_GLOO"] = str(int(on_shoal))
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(options.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, port, options, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def take_turn(self):
        """Returns the slowest rank's time, and the text."""
        for pipe in self.pipes:
            pipe.send(True)
        seconds, text, on_shoal = [pipe.recv() for pipe in self.pipes][0]
        if on_shoal != self.on_shoal:
            raise RuntimeError("SHOAL_REPLACE_GLOO did not choose the backend")
        return seconds, text

    def finish(self):
        for pipe in self.pipes:
            pipe.send(False)
        for process in self.processes:
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="EleutherAI/pythia-160m", help="the ranks must divide its heads"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    if not 2 <= options.ranks <= cores:
        parser.error(f"--ranks must be at least 2, and at most the number of cores, {cores}")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    jobs = [Job(options, on_shoal) for on_shoal in (True, False)]
    # The first round waits for the models to load, and warms up.
    rounds = [[job.take_turn() for job in jobs] for _ in range(1 + options.rounds)][1:]
    for job in jobs:
        job.finish()
    if any(ours[1] != gloo[1] for ours, gloo in rounds):
        raise RuntimeError("Shoal and Gloo generated different text")

    print(f"{options.model} in float32 on {options.ranks} ranks, {options.tokens} tokens a turn")
    print(repr(rounds[0][0][1]))
    print(f"{'tokens a second':18}{'Shoal':>8}{'Gloo':>8}{'speed-up':>10}")
    ours, gloo = (
        sorted(options.tokens / seconds for seconds, _ in turns)
        for turns in zip(*rounds, strict=True)
    )
    for name, index in ("best turn", -1), ("median turn", options.rounds // 2):
        print(f"{name:18}{ours[index]:8.1f}{gloo[index]:8.1f}{ours[index] / gloo[index]:10.2f}")


if __name__ == "__main__":
    main()
