import copy
import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor

import attnres_fx
from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError, NotAppliedError, OptionError
from attnres_fx.rules import RULES
from attnres_fx.rules.stamp import to_bytes
from tests import reference
from tests.stacks import Blend, assert_same_state, llama, logits, toy, trained

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def edit(file, change):
    """`change(tensors, record)` edits both in place."""
    with safetensors.safe_open(file, "pt") as reader:
        record = json.loads(reader.metadata()["attnres"])
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    change(tensors, record)
    safetensors.torch.save_file(tensors, file, {"attnres": json.dumps(record)})


@pytest.mark.parametrize("rule", RULES)
def test_load_rewrites_a_plain_model_or_fills_a_rewritten_one(file, rule):
    model = trained(toy(), rule=rule, mix="mean", eps=1e-4)
    attnres_fx.save(model, file)
    for target in (toy(), attnres_fx.apply(toy(), block_size=2, rule=rule, mix="mean", eps=1e-4)):
        assert attnres_fx.load(target, file) is target
        assert torch.equal(logits(target), logits(model))


def test_a_custom_rule_comes_from_the_caller(file):
    model = trained(toy(), rule=Blend)
    attnres_fx.save(model, file)
    with pytest.raises(CheckpointError, match="Pass it as rule="):
        attnres_fx.load(toy(), file)
    assert torch.equal(logits(attnres_fx.load(toy(), file, rule=Blend)), logits(model))


def test_ties_wrappers_and_folders(tmp_path):
    model = trained(llama(tie_word_embeddings=True))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    attnres_fx.save(torch.compile(model, backend="eager"), tmp_path)
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "attnres.safetensors")
    restored = attnres_fx.load(llama(tie_word_embeddings=True), tmp_path)
    assert restored.lm_head.weight is restored.model.embed_tokens.weight
    assert all(map(torch.equal, restored.parameters(), model.parameters()))
    attnres_fx.load(model, tmp_path)


def test_parts_rewritten_with_different_options(file):
    model = nn.ModuleDict({"left": trained(toy()), "right": trained(toy(), block_size=3, mix="mean")})
    attnres_fx.save(model, file)
    restored = attnres_fx.load(nn.ModuleDict({"left": toy(), "right": toy()}), file)
    assert_same_state(restored, model.state_dict())


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for linear in self.maps:
            x = x + linear(x).tanh()
        return x


def test_the_version_1_file_still_loads():
    model = attnres_fx.load(Tiny(), FIXTURES / "version1.safetensors")
    saved = safetensors.torch.load_file(FIXTURES / "version1.safetensors")
    queries, gains = ([saved[f"attnres_{i}.{name}"].double() for i in range(3)] for name in ("query", "gain"))
    start = x = torch.randn(5, 4).double()
    depth = reference.Depth(x, queries, gains, block_size=2, mix="mean")
    for i in range(3):
        x = depth((x @ saved[f"maps.{i}.weight"].double().T + saved[f"maps.{i}.bias"]).tanh())
    assert all(query.any() for query in queries)
    assert reference.relative_error(model(start.float()), x) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 3}, "block_size=2.*block_size=3"),
        ({"mix": "mean"}, "mix='sum'.*mix='mean'"),
        ({"eps": 1e-5}, "eps=1e-06.*eps=1e-05"),
        ({"rule": "highway"}, "rule='AttnRes'.*rule='Highway'"),
    ],
)
def test_other_settings_fail_by_name_and_change_nothing(file, options, message):
    source, model = trained(toy()), trained(toy(), **options)
    nn.init.normal_(source.tok.weight)
    attnres_fx.save(source, file)
    before = copy.deepcopy(model.state_dict())
    for load in (
        lambda: attnres_fx.load(model, file),
        lambda: model.load_state_dict(source.state_dict()),
        lambda: pickle.loads(pickle.dumps(model)).load_state_dict(source.state_dict(), strict=False),
        lambda: model.blocks[1].load_state_dict(source.blocks[1].state_dict(), strict=False),
    ):
        with pytest.raises(CheckpointError, match=message):
            load()
        assert_same_state(model, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [{"block_size": 3}, {"mix": "mean"}])
def test_a_distributed_checkpoint_is_not_loaded_in_place_under_other_settings(tmp_path, options):
    dcp.save(trained(toy()).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"attnres_0\._extra_state"):
        dcp.load(trained(toy(), **options).state_dict(), checkpoint_id=tmp_path)


def test_a_state_dict_is_tensors_and_survives_a_cast():
    plain, model = toy().state_dict(), trained(toy())
    state = model.state_dict()
    assert {key.rpartition(".")[2] for key in state.keys() - plain.keys()} == {
        "query",
        "gain",
        "_extra_state",
    }
    assert not list(model.buffers())
    model.load_state_dict({key: value.bfloat16() for key, value in state.items()})


def test_plain_weights_load_only_when_the_missing_queries_are_allowed():
    model = attnres_fx.apply(toy())
    with pytest.raises(RuntimeError, match=r"Missing key.*attnres_0\.query"):
        model.load_state_dict(toy().state_dict())
    assert all(
        "attnres" in key for key in model.load_state_dict(toy().state_dict(), strict=False).missing_keys
    )


STAMP = "blocks.0.attnres_0._extra_state"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, record: record.update(version=2), "version 2.*Upgrade"),
        (lambda tensors, record: record.pop("version"), "no format version"),
        (lambda tensors, record: record.update(rewrites=[]), "damaged"),
        (lambda tensors, record: record["rewrites"][0]["options"].update(rule="os.system"), "damaged"),
        (lambda tensors, record: record["rewrites"][0].update(module="trunk"), "'trunk'"),
        (lambda tensors, record: tensors.pop("blocks.1.attnres_0.query"), r"lacks: blocks.1.attnres_0.query"),
        (lambda tensors, record: tensors.update(more=torch.ones(1)), "no place for: more"),
        (lambda tensors, record: tensors.update({"norm.weight": torch.ones(1)}), "shapes for: norm.weight"),
        (lambda tensors, record: tensors.update({STAMP: to_bytes('{"version": 3}')}), "version 3"),
        (lambda tensors, record: tensors[STAMP].zero_(), "damaged"),
    ],
)
def test_a_bad_file_is_named_and_leaves_a_plain_model_plain(file, change, message):
    attnres_fx.save(trained(toy()), file)
    edit(file, change)
    model = toy()
    with pytest.raises(CheckpointError, match=message):
        attnres_fx.load(model, file)
    assert not named_rules(model)
    assert not any(module._load_state_dict_pre_hooks for module in model.modules())
    assert torch.equal(logits(model), logits(toy()))


def test_truncated_and_foreign_files(file):
    attnres_fx.save(trained(toy()), file)
    whole = file.read_bytes()
    for size in (0, 100, len(whole) - 1):
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="truncated"):
            attnres_fx.load(toy(), file)
    safetensors.torch.save_file(toy().state_dict(), file)
    with pytest.raises(CheckpointError, match=r"not written by attnres_fx\.save"):
        attnres_fx.load(toy(), file)


def test_an_interrupted_save_keeps_the_previous_file(file, monkeypatch):
    def interrupted(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    model = trained(toy())
    attnres_fx.save(model, file)
    monkeypatch.setattr(safetensors.torch, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        attnres_fx.save(trained(toy(), block_size=1), file)
    assert list(file.parent.iterdir()) == [file]
    assert torch.equal(logits(attnres_fx.load(toy(), file)), logits(model))


def test_models_without_reads_or_weights_are_refused(file):
    with pytest.raises(NotAppliedError):
        attnres_fx.save(toy(), file)
    with pytest.raises(CheckpointError, match="meta device"):
        attnres_fx.save(trained(toy()).to("meta"), file)
    attnres_fx.save(trained(toy()), file)
    with pytest.raises(CheckpointError, match="meta device"):
        attnres_fx.load(toy().to("meta"), file)


def _partition(layer):
    """What DeepSpeed's ZeRO-3 leaves of a weight between uses."""
    layer.weight.ds_numel, layer.weight.data = layer.weight.numel(), torch.empty(0)


def _wrap(layer):
    layer.weight = nn.Parameter(TwoTensor(layer.weight.data, layer.weight.data.clone()))


def _add_scales(layer):
    def add(module, state, prefix, metadata):
        state[f"{prefix}weight.absmax"] = torch.ones(1)

    layer.register_state_dict_post_hook(add)


@pytest.mark.parametrize(
    ("change", "message"), [(_partition, "sharded"), (_wrap, "quantised"), (_add_scales, "quantised")]
)
def test_weights_that_would_not_load_again_leave_the_earlier_file(file, change, message):
    model = trained(llama())
    attnres_fx.save(model, file)
    earlier = file.read_bytes()
    change(model.lm_head)
    with pytest.raises(CheckpointError, match=rf"{message}: lm_head\.weight"):
        attnres_fx.save(model, file)
    assert file.read_bytes() == earlier


def test_a_partitioned_model_is_not_rewritten():
    model = llama()
    _partition(model.lm_head)
    with pytest.raises(OptionError, match="before sharding"):
        attnres_fx.apply(model)


def test_to_empty_resets_the_reads():
    model = trained(toy()).to_empty(device="cpu")
    assert all(rule.gain.eq(1).all() and not rule.query.any() for _, rule in named_rules(model))


def test_reads_left_on_the_meta_device_raise():
    model = attnres_fx.apply(toy().to("meta"))
    model.load_state_dict(toy().state_dict(), strict=False, assign=True)
    with pytest.raises(RuntimeError, match="meta"):
        logits(model)


def test_the_guards_do_not_keep_a_model_alive():
    model = copy.deepcopy(trained(toy()))
    alive = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
