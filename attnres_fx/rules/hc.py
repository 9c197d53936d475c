"""Dynamic Hyper-Connections (arXiv 2409.19606)."""

import torch
from torch import Tensor, nn

from attnres_fx.rules.base import Site, State
from attnres_fx.rules.streams import MultiStream, deposit, gather, project, remix


class _Connections(nn.Module):
    """`columns` weights for each stream: a static part plus a small function of that stream."""

    def __init__(self, streams: int, width: int, columns: int) -> None:
        super().__init__()
        self.static = nn.Parameter(torch.empty(streams, columns))
        self.dynamic = nn.Parameter(torch.empty(columns, width))
        self.scale = nn.Parameter(torch.empty(1))

    @torch.no_grad()
    def start_from(self, static: Tensor) -> None:
        self.static.copy_(static)
        self.dynamic.zero_()
        self.scale.fill_(0.01)

    def forward(self, normalised: Tensor) -> Tensor:
        return self.static + self.scale * project(normalised, self.dynamic).tanh()


class HyperConnections(MultiStream):
    """A write remixes the streams and adds to each; a read is a weighted sum, and the last a plain sum."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.write_norm = nn.Parameter(torch.empty(site.width))
        self.mixing = _Connections(self.streams, site.width, self.streams)
        self.writing = _Connections(self.streams, site.width, 1)
        self.is_last = site.index == site.writes - 1
        if not self.is_last:
            self.read_norm = nn.Parameter(torch.empty(site.width))
            self.reading = _Connections(self.streams, site.width, 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        identity = torch.eye(self.streams)
        nn.init.ones_(self.write_norm)
        self.mixing.start_from(identity)
        self.writing.start_from(torch.ones(self.streams, 1))
        if not self.is_last:
            nn.init.ones_(self.read_norm)
            self.reading.start_from(identity[:, (self.site.index + 1) % self.streams, None])

    def write(self, state: State, update: Tensor) -> State:
        (streams,) = state
        normalised = self.normalised(streams) * self.write_norm
        return (
            deposit(remix(streams, self.mixing(normalised)), update, self.writing(normalised).squeeze(-1)),
        )

    def read(self, state: State) -> Tensor:
        (streams,) = state
        if self.is_last:
            return streams.sum(-2)
        return gather(streams, self.reading(self.normalised(streams) * self.read_norm).squeeze(-1))
