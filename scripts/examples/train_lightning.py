"""Train with Lightning, in 2 processes that it starts itself.

shardforge build recipes/imagenet.yaml
python scripts/examples/train_lightning.py shards/imagenet runs [--resume runs/step-4.ckpt]
"""

import lightning
import torch
from common import parse_arguments, tiny_network
from lightning.pytorch.callbacks import ModelCheckpoint

import shardforge


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.network = tiny_network(classes)

    def training_step(self, batch: dict) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch["image"]), batch["target"])

    def validation_step(self, batch: dict) -> None:
        is_right = self.network(batch["image"]).argmax(1) == batch["target"]
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    arguments = parse_arguments(__doc__)
    saver = ModelCheckpoint(
        arguments.output,
        "step-{step}",
        auto_insert_metric_name=False,
        every_n_train_steps=arguments.save_every,
        save_top_k=-1,
    )
    device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    trainer = lightning.Trainer(
        accelerator=device, devices=2, strategy="ddp", max_epochs=arguments.epochs, callbacks=saver, logger=False
    )
    loader = shardforge.loader(arguments.shards / "train", arguments.batch_size, device=device)
    val_loader = shardforge.loader(arguments.shards / "val", arguments.batch_size, device=device)
    trainer.fit(Classifier(len(loader.classes)), loader, val_loader, ckpt_path=arguments.resume)


if __name__ == "__main__":
    main()
