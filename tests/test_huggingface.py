import accelerate
import peft
import pytest
import torch
import transformers

import attnres_fx
from attnres_fx.codegen import steps
from attnres_fx.errors import CheckpointError
from tests import reference
from tests.chains import Passes
from tests.stacks import IDS, ByHand, assert_same_state, llama, logits, loss_of, trained

ROWS = [{"input_ids": row, "labels": row} for row in IDS]


def trainer_for(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, **options},
        per_device_train_batch_size=len(ROWS),
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


def assert_trained_like(model, by_hand, count):
    optimizer = torch.optim.SGD(by_hand.parameters(), 0.1)
    for _ in range(count):
        optimizer.zero_grad()
        loss_of(by_hand(IDS), IDS).backward()
        optimizer.step()
    for weight, expected in zip(model.parameters(), by_hand.parameters(), strict=True):
        assert reference.relative_error(weight, expected) < 1e-4


def test_trainer_saves_and_resumes(tmp_path):
    model = trained(llama())
    by_hand = ByHand(model)
    trainer_for(model, tmp_path).train()
    assert_trained_like(model, by_hand, 4)
    assert_same_state(attnres_fx.from_pretrained(tmp_path / "checkpoint-4"), model.state_dict())
    with pytest.raises(ValueError, match="attnres_fx"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")

    halfway = str(tmp_path / "checkpoint-2")
    resumed = attnres_fx.apply(llama(), block_size=2)
    trainer_for(resumed, tmp_path / "resumed").train(resume_from_checkpoint=halfway)
    assert_trained_like(resumed, by_hand, 0)
    with pytest.raises(CheckpointError, match="block_size=2"):
        trainer_for(attnres_fx.apply(llama(), block_size=3), tmp_path / "other").train(halfway)
    with pytest.raises(ValueError, match="parameter group"):
        trainer_for(llama(), tmp_path / "plain").train(halfway)


@pytest.mark.parametrize("adapter", [False, True])
def test_trainer_goes_back_to_the_best_model(tmp_path, adapter):
    def build():
        config = attnres_fx.peft_config(peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        return peft.get_peft_model(trained(llama()), config) if adapter else trained(llama())

    early, best = build(), build()
    trainer_for(early, tmp_path / "early", max_steps=2).train()
    options = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    trainer_for(best, tmp_path / "best", load_best_model_at_end=True, **options).train()
    assert_same_state(best, early.state_dict())
    assert not torch.equal(attnres_fx.queries(best)[0], attnres_fx.queries(build())[0])


@pytest.mark.parametrize("backend", [pytest.param("attnres", marks=pytest.mark.slow), "aot_eager"])
def test_trainer_compiles(tmp_path, backend):
    model = trained(llama(layers=1))
    by_hand = ByHand(model)
    trainer_for(model, tmp_path, max_steps=2, torch_compile=True, torch_compile_backend=backend).train()
    assert_trained_like(model, by_hand, 2)
    assert_same_state(attnres_fx.from_pretrained(tmp_path / "checkpoint-2"), model.state_dict())


OFFLOADED = {
    "model.embed_tokens": "cpu",
    "model.rotary_emb": "cpu",
    "model.layers.0": "disk",
    "model.layers.1": "cpu",
    "model.layers.2": "disk",
    "model.norm": "cpu",
    "lm_head": "cpu",
}


def dispatched(model, folder):
    return accelerate.dispatch_model(model, OFFLOADED, offload_dir=folder)


def restored_with_a_device_map(model, folder):
    model.save_pretrained(folder / "saved", max_shard_size="20KB")
    return attnres_fx.from_pretrained(folder / "saved", device_map=OFFLOADED, offload_folder=folder)


def loaded_into_empty_weights(model, folder):
    model.save_pretrained(folder / "saved")
    with accelerate.init_empty_weights():
        empty = attnres_fx.apply(llama(), block_size=2)
    return accelerate.load_checkpoint_and_dispatch(
        empty, str(folder / "saved"), OFFLOADED, offload_folder=folder
    )


def rewritten_under_hooks(model, folder):
    hooked = attnres_fx.apply(dispatched(llama(), folder), block_size=2)
    hooked.load_state_dict({k: v for k, v in model.state_dict().items() if "attnres" in k}, strict=False)
    return hooked


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize(
    "place", [dispatched, restored_with_a_device_map, loaded_into_empty_weights, rewritten_under_hooks]
)
def test_device_maps(tmp_path, place):
    model = trained(llama())
    expected = ByHand(model)(IDS)
    model = place(model, tmp_path)
    assert any(weight.is_meta for weight in model.parameters())
    assert reference.relative_error(logits(model), expected) < 1e-5
    model.save_pretrained(tmp_path / "again")
    assert reference.relative_error(logits(attnres_fx.from_pretrained(tmp_path / "again")), expected) < 1e-5


def assert_generates_as_by_hand(model, by_hand, **options):
    """Every step's logits against a run of that row alone, with no cache and no padding."""
    prompts = IDS[:2, :5].clone()
    prompts[1, :2] = 0
    found = model.generate(
        prompts,
        attention_mask=prompts != 0,
        max_new_tokens=4,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    for row, sequence in enumerate(found.sequences):
        expected = by_hand(sequence[None, 2 * row : -1])[0, -4:]
        beams = found.beam_indices[row] if "num_beams" in options else [row] * 4
        scores = torch.stack([step[beam] for step, beam in zip(found.logits, beams, strict=True)])
        assert reference.relative_error(scores, expected) < 1e-4


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
@pytest.mark.parametrize("cache", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_generate(cache, options):
    model = trained(llama())
    assert_generates_as_by_hand(model, ByHand(model), **cache, **options)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_through_the_backend(options):
    model, backend = trained(llama(layers=1)), Passes()
    by_hand = ByHand(model)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    assert_generates_as_by_hand(model, by_hand, **options)
    assert len(backend.graphs) <= 3
    assert len(backend.calls(steps.fused_read)) == 2 * len(backend.graphs)
