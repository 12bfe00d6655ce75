"""Train a tiny ViT with the Hugging Face Trainer.

shardforge build recipes/imagenet.yaml
torchrun --nproc-per-node 2 scripts/examples/train_huggingface.py shards/imagenet runs [--resume runs/checkpoint-4]
"""

import torch
from common import parse_arguments
from transformers import EvalPrediction, TrainingArguments, ViTConfig, ViTForImageClassification

import shardforge
from shardforge.integrations.huggingface import Trainer


def count_hits(result: EvalPrediction) -> dict[str, int]:
    return {"right": int((result.predictions.argmax(1) == result.label_ids).sum()), "of": len(result.label_ids)}


def main() -> Trainer:
    arguments = parse_arguments(__doc__)
    options = TrainingArguments(
        arguments.output,
        num_train_epochs=arguments.epochs,
        save_steps=arguments.save_every,
        eval_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    loader = shardforge.loader(arguments.shards / "train", arguments.batch_size, device=options.device)
    val_loader = shardforge.loader(arguments.shards / "val", arguments.batch_size, device=options.device)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = ViTForImageClassification(ViTConfig(patch_size=32, num_labels=len(loader.classes), **sizes))

    trainer = Trainer(model, options, train_dataset=loader, eval_dataset=val_loader, compute_metrics=count_hits)
    trainer.train(resume_from_checkpoint=arguments.resume)
    return trainer


if __name__ == "__main__":
    main()
