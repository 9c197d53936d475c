"""Real weights, downloaded from the Hugging Face Hub."""

import re

import pytest
import torch
import transformers

import attnres_fx
from attnres_fx import demo
from tests.reference import relative_error

pytestmark = pytest.mark.slow

TEXT = "translate English to German: The residual stream is a sum over depth, and"
MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", 24),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", 60),
    "facebook/dinov2-small": ("AutoModel", 24),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", 30),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", 20),
}


def _inputs(name, model):
    if model.main_input_name == "input_ids":
        return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    shape = (1, 3, 112, 112) if model.main_input_name == "pixel_values" else (1, 80, 3000)
    return {model.main_input_name: torch.randn(shape)}


@torch.no_grad()
def _results(model, inputs):
    decoder = {"decoder_input_ids": torch.tensor([[0, 11, 12]])} if model.config.is_encoder_decoder else {}
    text = (
        model.generate(**inputs, max_new_tokens=8, do_sample=False).tolist() if model.can_generate() else None
    )
    return model(**inputs, **decoder)[0], text


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_greedy_text_are_unchanged(name):
    auto_class, reads = MODELS[name]
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    inputs = _inputs(name, model)
    expected, expected_text = _results(model, inputs)
    output, text = _results(attnres_fx.apply(model, blocks=8), inputs)
    assert len(attnres_fx.queries(model)) == reads
    assert relative_error(output, expected) < 1e-5 and text == expected_text


def test_the_demo(capsys):
    demo.main(["--steps", "2", "--tokens", "16", "--no-compile"])
    printed = capsys.readouterr().out
    assert "24 writes of width 768" in printed
    assert float(re.search(r"after apply: (\S+)", printed)[1]) < 1e-5
    assert float(re.search(r"query norm: (\S+)", printed)[1]) > 0
