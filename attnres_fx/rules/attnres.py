"""Attention Residuals as a rule."""

import torch
from torch import Tensor, nn

from attnres_fx.ops import scaled_read
from attnres_fx.rules.base import Rule, Site, State
from attnres_fx.rules.shards import Shards, local_weight


class AttnRes(Rule):
    """The state is the sources: the embedding, the finished blocks, and the running sum."""

    keeps_function = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.query = nn.Parameter(torch.empty(site.width))
        self.gain = nn.Parameter(torch.empty(site.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.query)
        nn.init.ones_(self.gain)

    def write(self, state: State, update: Tensor) -> State:
        if len(state) < self.site.sources:
            return *state, update
        return *state[:-1], state[-1] + update

    def read(self, state: State) -> Tensor:
        return self.read_shard(state, None)

    def read_shard(self, state: State, shards: Shards | None) -> Tensor:
        query, gain = local_weight(self.query, shards), local_weight(self.gain, shards)
        scale = len(state) if self.site.mix == "sum" else 1
        return scaled_read(state, query, gain, self.site.eps, float(scale))
