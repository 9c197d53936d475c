"""The gated residual of Qwen4-Exp."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnres_fx.rules.base import Site, State
from attnres_fx.rules.streams import INIT_STD, MultiStream, deposit, project


class GatedResidual(MultiStream):
    """A read is the mean of the normalised streams, gated by component. A write has one gate a stream."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        features, rank = self.streams * site.width, max(site.width // 8, 1)
        self.write_norm = nn.Parameter(torch.empty(features))
        self.writing = nn.Parameter(torch.empty(self.streams, features))
        self.read_norm = nn.Parameter(torch.empty(features))
        self.down = nn.Parameter(torch.empty(rank, features))
        self.up = nn.Parameter(torch.empty(features, rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for norm in (self.write_norm, self.read_norm):
            nn.init.ones_(norm)
        for weight in (self.writing, self.down, self.up):
            nn.init.normal_(weight, std=INIT_STD)

    def write(self, state: State, update: Tensor) -> State:
        (streams,) = state
        normalised = self.normalised(streams).flatten(-2) * self.write_norm
        return (deposit(streams, update, 2 * (project(normalised, self.writing) / self.streams).sigmoid()),)

    def read(self, state: State) -> Tensor:
        (streams,) = state
        normalised = self.normalised(streams).flatten(-2) * self.read_norm
        gates = project(F.silu(project(normalised, self.down) / self.streams), self.up).sigmoid()
        return (gates * normalised).view_as(streams).mean(-2).to(streams.dtype)
