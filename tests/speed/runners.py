"""What a contender's process does."""

import torch

prepared = []


def prepare(function, *arguments, warm):
    torch.manual_seed(0)
    prepared.append(function(*arguments))
    if warm:
        work()


def work():
    outcome = prepared[0]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return outcome
