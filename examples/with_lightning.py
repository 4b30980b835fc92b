"""Lightning. Run it with python, or as `torchrun --nproc-per-node 2 examples/with_lightning.py`."""

import lightning
import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy

from ffcv_bridge import Decode, Loader

pipelines = {
    "image": [T.RandomResizedCrop(48, (0.7, 1)), T.ToTensor()],
    "label": [Decode()],
}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = toy.make_classifier(), []

    def train_dataloader(self):
        # Lightning shards only a DataLoader, so this loader shards the samples itself.
        options = {"shuffle": True, "distributed": self.trainer.world_size > 1}
        return Loader("classes.beton", 16, pipelines=pipelines, **options)

    def training_step(self, batch, _):
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.losses.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        toy.report(self.current_epoch, self.losses)
        self.losses.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


torch.manual_seed(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, barebones=True
)
trainer.fit(Classifier())
