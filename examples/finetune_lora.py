"""Give a pretrained model Attention Residuals, and fine-tune its queries with a LoRA adapter.

python examples/finetune_lora.py --model distilbert/distilgpt2 --text README.md --out runs/lora
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import attnres_fx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--out", default="runs/lora")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    # With the default mix, the rewritten model starts as the same function.
    model = attnres_fx.apply(AutoModelForCausalLM.from_pretrained(args.model))
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = get_peft_model(model, attnres_fx.peft_config(config))
    model.print_trainable_parameters()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        logging_steps=10,
        torch_compile_backend="attnres" if args.compile else None,
    )
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, 64, 64)]
    Trainer(model, settings, train_dataset=rows).train()
    model.save_pretrained(args.out)

    restored = attnres_fx.from_pretrained(args.out)  # the base model, its rewrite and the adapter
    output = restored.generate(input_ids=ids[None, :8], max_new_tokens=16)
    print(tokenizer.decode(output[0]))


if __name__ == "__main__":
    main()
