"""Under Lightning, epochs differ and checkpoints resume, with no hook of the user's."""

import lightning
import pytest
import torch
from ffcv.loader import OrderOption
from lightning.pytorch.callbacks import ModelCheckpoint
from support.loading import make_loader
from torch.utils.data import DistributedSampler

from ffcv_bridge.loading import iteration

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self, dataset):
        super().__init__()
        self.weight, self.dataset, self.seen = torch.nn.Parameter(torch.ones(1)), dataset, []

    def train_dataloader(self):
        self.loader = make_loader(self.dataset, [], 25, order=OrderOption.RANDOM)
        return self.loader

    def training_step(self, batch, _):
        self.seen += batch[1].tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Validating(Recorder):
    def val_dataloader(self):
        return make_loader(self.dataset, [], 50)

    def validation_step(self, *_):
        pass


class Sampling(Recorder):
    def train_dataloader(self):
        return make_loader(self.dataset, [], 25, sampler=DistributedSampler(range(100), 1, 0))


class Counting(Recorder):
    def train_dataloader(self):
        super().train_dataloader().next_epoch = 10 * self.current_epoch
        return self.loader


class WithHooks(Recorder):
    """Defines the hooks that the first release required."""

    first_epoch = 0

    def on_load_checkpoint(self, checkpoint):
        self.first_epoch = checkpoint["epoch"] + 1

    def train_dataloader(self):
        super().train_dataloader().set_epoch(self.first_epoch)
        return self.loader

    def on_train_batch_start(self, *_):
        if self.trainer.is_last_batch:
            self.loader.set_epoch(self.loader.next_epoch)


def fit(model, folder, checkpoint=None, reload=0, **every):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, **every)
    options = {"accelerator": "cpu", "logger": False, "callbacks": saving, "max_epochs": 4}
    trainer = lightning.Trainer(reload_dataloaders_every_n_epochs=reload, **options)
    trainer.fit(model, ckpt_path=checkpoint)
    return model.seen


def list_four_epochs(data, cls):
    loader = (Sampling if cls is Sampling else Recorder)(data.small).train_dataloader()
    loader.set_epoch(1)  # Lightning consumes epoch 0 when it checks that the loader is iterable.
    return [label for _ in range(4) for _, labels in loader for label in labels.tolist()]


@pytest.mark.parametrize("reload", [0, 1, 3])
@pytest.mark.parametrize("cls", [Recorder, Sampling])
def test_epochs_advance_even_if_the_loader_is_recreated(data, tmp_path, cls, reload):
    assert fit(cls(data.small), tmp_path, reload=reload) == list_four_epochs(data, cls)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "reload"),
    [(Recorder, 0), (Recorder, 1), (Sampling, 0), (Sampling, 1), (Validating, 0), (WithHooks, 0)],
)
@pytest.mark.parametrize(
    ("every", "steps"),
    [({"every_n_epochs": 1}, 8), ({"every_n_train_steps": 6}, 6), ({"every_n_train_steps": 8}, 8)],
)
def test_a_checkpoint_resumes_exactly(data, tmp_path, cls, reload, every, steps):
    fit(cls(data.small), tmp_path, None, reload, **every)

    rest = fit(cls(data.small), tmp_path, tmp_path / f"step={steps}.ckpt", reload, **every)

    assert rest == list_four_epochs(data, cls)[25 * steps :]


class Choosing(Recorder):
    def train_dataloader(self):
        return make_loader(self.dataset, [], 25, distributed=False)


def test_several_ranks_need_a_choice_about_sharding(data, tmp_path, monkeypatch):
    monkeypatch.setattr(iteration, "count_group_ranks", lambda: 2)

    with pytest.raises(ValueError, match=r"Lightning shards only a DataLoader.*distributed=True"):
        fit(Recorder(data.small), tmp_path)
    assert fit(Choosing(data.small), tmp_path) == list(range(100)) * 4
    assert len(fit(Sampling(data.small), tmp_path)) == 400


def test_an_epoch_that_the_user_assigns_is_not_counted_twice(data, tmp_path):
    fit(model := Counting(data.small), tmp_path, reload=1)

    assert model.loader.next_epoch == 30 + 3  # Lightning makes three iterators for each new loader.
