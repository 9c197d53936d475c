"""AttnRes written by hand from the definition. Nothing here uses the package."""

import torch


def read(sources, query, gain=None, eps=1e-6):
    values = torch.stack(list(sources))
    keys = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    if gain is not None:
        keys = keys * gain
    weights = (keys * query).sum(-1).softmax(0)
    return (weights.unsqueeze(-1) * values).sum(0)


class Depth:
    """Call it with each write in turn; it returns the read that follows."""

    def __init__(self, embedding, queries, gains, block_size, mix="sum", eps=1e-6):
        self.embedding, self.queries, self.gains = embedding, queries, gains
        self.block_size, self.mix, self.eps = block_size, mix, eps
        self.writes = []

    def __call__(self, write):
        index = len(self.writes)
        self.writes.append(write)
        starts = range(0, len(self.writes), self.block_size)
        sources = [self.embedding, *(sum(self.writes[i : i + self.block_size]) for i in starts)]
        mixed = read(sources, self.queries[index], self.gains[index], self.eps)
        return mixed * len(sources) if self.mix == "sum" else mixed


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)).item()
