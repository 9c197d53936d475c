import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnres_fx.ops import READ
from attnres_fx.passes.graph import op_name
from attnres_fx.passes.recognise import recognise_reads
from tests import reference
from tests.graphs import export_graph, recorded_graph
from tests.zoo import ZOO

D, EPS = 4, 1e-2


class Spelled(nn.Module):
    """A chain with one read a write, each by `spelling(module, sources)`."""

    def __init__(self, spelling, writes=3):
        super().__init__()
        self.spelling, self.writes, self.eps = spelling, writes, EPS
        self.norm, self.proj = nn.RMSNorm(D, EPS), nn.Linear(D, 1, bias=False)
        self.query = nn.Parameter(torch.randn(D))
        nn.init.normal_(self.norm.weight)

    def rstd(self, v, dim=-1):
        return torch.rsqrt(v.pow(2).mean(dim, keepdim=True) + self.eps)

    def forward(self, x):
        sources = [x]
        for _ in range(self.writes):
            sources.append(x.sin())
            x = self.spelling(self, sources)
        return x


def paper(m, sources):
    v = torch.stack(sources)
    logits = torch.einsum("d, n b t d -> n b t", m.proj.weight.squeeze(), m.norm(v))
    return torch.einsum("n b t, n b t d -> b t d", logits.softmax(0), v)


def linear(m, sources):
    v = torch.stack(sources, dim=2)
    return (F.softmax(m.proj(m.norm(v)), dim=2) * v).sum(2)


def matmul(m, sources):
    v = torch.stack(sources, -2)
    weights = (F.rms_norm(v, (D,), eps=m.eps) @ m.query / D**0.5).softmax(-1)
    return len(sources) * (weights[..., None, :] @ v).squeeze(-2)


def folded(m, sources):
    v = torch.stack(sources)
    scores = (v * ((1 + m.norm.weight) * m.proj.weight[0])).sum(-1) * m.rstd(v).squeeze(-1)
    return (v * torch.softmax(scores, 0).unsqueeze(-1)).sum(0)


def stacked_last(m, sources):
    v = torch.stack(sources, -1)
    weights = (m.query @ (v * m.rstd(v, -2))).softmax(-1)
    return torch.matmul(v, weights.unsqueeze(-1))[..., 0]


def permuted(m, sources):
    v = torch.stack(sources).permute(1, 2, 0, 3)
    return (m.proj(m.norm(v)).transpose(-1, -2).softmax(-1) @ v).sum(-2)


def flattened(m, sources):
    v = torch.stack([source.view(-1, D) for source in sources])
    weights = torch.einsum("...d,d", m.norm(v), m.query * 0.5).softmax(0)
    return torch.einsum("l...,l...d->...d", weights, v).view(sources[0].shape)


def grown_by_cat(m, sources):
    v = sources[0].new_zeros(sources[0].shape[0] * sources[0].shape[1], 0, D)
    for source in sources:
        v = torch.cat([v, source.view(-1, D).unsqueeze(1)], dim=1)
    scores = (v * m.rstd(v) * (m.norm.weight * m.proj.weight.squeeze(0))).sum(-1)
    return torch.matmul(scores.softmax(-1).unsqueeze(1), v).squeeze(1).view_as(sources[0])


def opaque_history(m, sources):
    v = torch.cat([torch.stack(sources[:-1]).cos(), sources[-1][None]])
    return (m.proj(m.norm(v)).softmax(0) * v).sum(0)


def one_source(m, sources):
    return paper(m, sources[-1:])


def source_changes_later(m, sources):
    read = paper(m, sources)
    sources[-1].add_(read)
    return read


def source_changes_between_cats(m, sources):
    last = sources[-1] + 1
    history = torch.stack([*sources[:-1], last])
    last.mul_(2)
    v = torch.cat([history, last.unsqueeze(0)])
    return (m.proj(m.norm(v)).softmax(0) * v).sum(0)


def strided_sources(m, sources):
    return linear(m, [source.mT.contiguous().mT for source in sources]).view(-1).view_as(sources[0])


READS = [paper, linear, matmul, folded, stacked_last, permuted, flattened, grown_by_cat]
READS += [one_source, source_changes_later, source_changes_between_cats, strided_sources]


def variant(keys=None, weights=None, values=None):
    def spelling(m, sources):
        v = torch.stack(sources)
        k = keys(m, v) if keys else m.norm(v)
        w = weights(m, k) if weights else m.proj(k).softmax(0)
        return (w * (values(m, v) if values else v)).sum(0)

    return spelling


def weights_used_elsewhere(m, sources):
    v = torch.stack(sources)
    weights = m.proj(m.norm(v)).softmax(0)
    return (weights * v).sum(0) + weights[0]


def stack_changes(m, sources):
    v = torch.stack(sources)
    weights = m.proj(m.norm(v.clone())).softmax(0)
    v[0].mul_(2)
    return (weights * v).sum(0)


OTHERS = {
    "normalised_values": variant(values=lambda m, v: m.norm(v)),
    "raw_keys": variant(keys=lambda m, v: v),
    "layer_norm_keys": variant(keys=lambda m, v: F.layer_norm(v, (D,))),
    "keys_normalised_over_sources": variant(keys=lambda m, v: v * m.rstd(v, 0)),
    "detached_keys": variant(keys=lambda m, v: m.norm(v.detach())),
    "softmax_over_tokens": variant(weights=lambda m, k: m.proj(k).softmax(2)),
    "softmax_per_channel": variant(weights=lambda m, k: (k * m.query).softmax(0)),
    "sigmoid": variant(weights=lambda m, k: m.proj(k).sigmoid()),
    "bias_per_source": variant(
        weights=lambda m, k: (m.proj(k) + m.query[: len(k), None, None, None]).softmax(0)
    ),
    "query_over_tokens": variant(weights=lambda m, k: (k * m.query[:, None]).sum(-1, True).softmax(0)),
    "transposed_weights": variant(weights=lambda m, k: m.proj(k).softmax(0).transpose(1, 2)),
    "squared_weights": variant(weights=lambda m, k: m.proj(k).softmax(0) ** 2),
    "weights_used_elsewhere": weights_used_elsewhere,
    "stack_changes": stack_changes,
}


class Recognising:
    """A backend that keeps the rewritten graphs and their numbers of reads."""

    def __init__(self):
        self.counts, self.graphs = [], []

    def __call__(self, gm, _):
        self.counts.append(recognise_reads(gm))
        self.graphs.append(gm)
        return gm


def names(gm):
    return {op_name(node) for node in gm.graph.nodes}


def assert_same_function(module, rewritten, x):
    leaves = [x.requires_grad_(), *module.parameters()]
    probe = torch.randn_like(x)
    results = [
        (output, torch.autograd.grad(output, leaves, probe, allow_unused=True))
        for output in (rewritten(x), module(x))
    ]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("dynamic", "shape"), [(False, (D, D, D)), (False, (1, 1, D)), (True, (2, 3, D))])
@pytest.mark.parametrize("spelling", READS)
def test_spellings_become_reads(spelling, dynamic, shape):
    module, backend = Spelled(spelling).double(), Recognising()
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_same_function(module, compiled, torch.randn(shape, dtype=torch.float64))
    if dynamic:
        assert_same_function(module, compiled, torch.randn(3, 5, D, dtype=torch.float64))
    assert backend.counts == [3]
    assert not names(backend.graphs[0]) & {"stack", "cat", "softmax"}


@pytest.mark.parametrize("capture", [recorded_graph, export_graph])
@pytest.mark.parametrize("spelling", [paper, linear, folded, opaque_history])
def test_other_kinds_of_graph(spelling, capture):
    module, x = Spelled(spelling, writes=2), torch.randn(2, 3, D)
    gm = capture(module, [x])
    assert recognise_reads(gm) == 2
    if capture is not recorded_graph:
        torch.testing.assert_close(gm(x), module(x))


@pytest.mark.parametrize("name", OTHERS)
def test_other_mathematics_is_left_alone(name):
    # The last read has D sources, so that shapes cannot tell the axes apart.
    backend = Recognising()
    torch.compile(Spelled(OTHERS[name]), backend=backend, fullgraph=True)(torch.randn(D, D, D))
    assert backend.counts == [0]


def test_the_variants_start_from_a_read():
    assert recognise_reads(recorded_graph(Spelled(variant()), [torch.randn(D, D, D)])) == 3


def test_inkling2_is_left_alone():
    pytest.importorskip("transformers.models.inkling2")
    model, kwargs = ZOO["inkling2_text"].build()
    model.set_attn_implementation("eager")
    backend = Recognising()
    torch.compile(model, backend=backend)(**kwargs)
    assert not any(backend.counts)
    assert any({"cat", "softmax"} <= names(gm) for gm in backend.graphs)


def test_reads_may_share_their_keys():
    def two_reads(m, sources):
        v = torch.stack(sources)
        k = m.norm(v)
        first, second = ((k @ query).softmax(0)[..., None] * v for query in (m.query, m.proj.weight[0]))
        return first.sum(0) * second.sum(0).cos()

    module, backend = Spelled(two_reads, writes=1).double(), Recognising()
    assert_same_function(module, torch.compile(module, backend=backend), torch.randn(2, 3, D).double())
    assert backend.counts == [2]
    assert "stack" not in names(backend.graphs[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bf16_sources_mixed_in_fp32_are_rounded_only_where_the_model_rounds(dtype):
    query, gain = torch.randn(2, D, dtype=torch.bfloat16)
    sources = list(torch.randn(3, 2, 5, D, dtype=torch.bfloat16))

    def spelled(sources):
        return reference.read([s.float() for s in sources], query.float(), 1 + gain.float()).to(dtype)

    backend = Recognising()
    torch.testing.assert_close(torch.compile(spelled, backend=backend)(sources), spelled(sources))
    assert backend.counts == [1]


def test_flas_reference_is_one_read_on_the_unflattened_sources():
    naive = pytest.importorskip("fla.ops.attnres.naive").naive_attnres
    arguments = torch.randn(D, 1), list(torch.randn(3, 2, 5, D)), torch.randn(D)
    backend = Recognising()
    torch.testing.assert_close(torch.compile(naive, backend=backend)(*arguments), naive(*arguments))
    (read,) = backend.graphs[0].graph.find_nodes(op="call_function", target=READ)
    assert [source.op for source in read.args[0]] == ["placeholder"] * 3
