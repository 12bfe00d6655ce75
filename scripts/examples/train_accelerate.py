"""Train with Accelerate.

shardforge build recipes/imagenet.yaml
torchrun --nproc-per-node 2 scripts/examples/train_accelerate.py shards/imagenet runs [--resume runs/step-4]
"""

import torch
from accelerate import Accelerator
from common import parse_arguments, tiny_network

import shardforge


def main() -> None:
    arguments = parse_arguments(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    # The loader splits and places batches itself, so it needs no prepare().
    options = {"batch_size": arguments.batch_size, "device": accelerator.device}
    loader = shardforge.loader(arguments.shards / "train", **options)
    val_loader = shardforge.loader(arguments.shards / "val", pad_last=True, **options)
    model = tiny_network(len(loader.classes))
    model, optimiser = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    accelerator.register_for_checkpointing(loader)
    step = 0
    if arguments.resume:
        accelerator.load_state(arguments.resume)  # No skip_first_batches: the loader is already in its place.
        step = int(arguments.resume.rstrip("/").rpartition("-")[2])

    for epoch in range(loader.epoch, arguments.epochs):
        model.train()
        for batch in loader:
            optimiser.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["target"]))
            optimiser.step()
            step += 1
            if step % arguments.save_every == 0:
                accelerator.save_state(arguments.output / f"step-{step}")

        model.eval()
        hits = []
        for batch in val_loader:
            with torch.no_grad():
                is_right = model(batch["image"]).argmax(1) == batch["target"]
            hits += accelerator.gather(is_right)[accelerator.gather(batch["valid"])].tolist()
        accelerator.print(f"epoch {epoch}: {sum(hits)} of {len(hits)} right")


if __name__ == "__main__":
    main()
