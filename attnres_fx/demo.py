"""`python -m attnres_fx.demo`: rewrite a pretrained language model, check it, and train it briefly."""

import argparse
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnres_fx


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="in each sequence")
    parser.add_argument("--no-compile", action="store_true", help="skip the compiler, and its wait")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    # The text is Python's own reference manual, which needs no download.
    ids = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False)["input_ids"]
    sequences = torch.tensor(ids, device=device).unfold(0, args.tokens, args.tokens)
    sequences = sequences[torch.randperm(len(sequences))]
    held_out, training = sequences[:4], sequences[4:]

    print(attnres_fx.explain(model, blocks=8), end="\n\n")
    with torch.no_grad():
        before = model(held_out, labels=held_out)
        attnres_fx.apply(model, blocks=8)
        change = (model(held_out).logits - before.logits).norm() / before.logits.norm()
    print(f"Relative change of the logits after apply: {change:.1e}")

    optimizer = torch.optim.AdamW(attnres_fx.param_groups(model, read_lr=2e-3), lr=5e-5)
    step = model if args.no_compile else torch.compile(model, backend="attnres")
    print(
        f"Training on {device}."
        + ("" if args.no_compile else " The first step compiles, which takes a while.")
    )
    model.train()
    for _ in (progress := trange(args.steps, unit="step")):
        batch = training[torch.randint(len(training), (8 if device.type == "cuda" else 1,))]
        loss = step(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    with torch.no_grad():
        after = model.eval()(held_out, labels=held_out).loss
    largest = max(query.norm().item() for query in attnres_fx.queries(model))
    print(f"Held-out loss: {before.loss:.3f} before, {after:.3f} after. Largest query norm: {largest:.3f}")


if __name__ == "__main__":
    main()
