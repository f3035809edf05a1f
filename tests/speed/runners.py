"""What a candidate's process does."""

import torch

from bench.allocator import keep_freed_memory

prepared = []


def prepare(function, *arguments, warm):
    if getattr(function, "__module__", None) == "ours":
        keep_freed_memory()  # as the command does
    torch.manual_seed(0)
    prepared.append(function(*arguments))
    if warm:
        work()


def work():
    outcome = prepared[0]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return outcome
