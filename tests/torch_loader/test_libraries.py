"""Other libraries' Datasets can be compiled unchanged, and their training loops take the result."""

import io
import tarfile

import pytest
import timm.data
import torch
import torchvision.transforms as T
import webdataset
from support.loading import run_on_two_ranks
from support.torch_loading import assert_same_batches, is_in_block, list_jpegs, open_photos
from support.tracing import assert_equal, list_inner, read_summary
from torch.utils.data import DataLoader

from ffcv_bridge import compile

STEPS = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
WORKERS = pytest.mark.parametrize("num_workers", [0, 2])


def assert_compiled(dataset):
    plan = dataset.explain()
    assert any(runs == "compiled" for _, runs in list_inner(plan))
    assert "decoding in Pillow" in read_summary(plan)[0]
    assert not read_summary(plan)[1]


@pytest.fixture
def hub():
    datasets = pytest.importorskip("datasets")
    columns = {"image": [{"bytes": file} for file in list_jpegs()], "label": list(range(12))}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def transform_rows(rows):
    return {
        "pixel_values": [STEPS(it.convert("RGB")) for it in rows["image"]],
        "labels": rows["label"],
    }


@WORKERS
def test_hugging_face_dataset(hub, num_workers):
    assert_same_batches(hub.with_transform(transform_rows), num_workers=num_workers)


@WORKERS
def test_hugging_face_stream(hub, num_workers):
    stream = hub.to_iterable_dataset(2).map(lambda row: {"image": STEPS(row["image"])})

    assert_same_batches(stream, num_workers=num_workers)
    assert_compiled(compile(stream))
    assert_compiled(compile(stream.shuffle(buffer_size=3)))  # This runs `map` on threads.


def test_what_hugging_face_derives_stays_compiled(hub):
    assert_compiled(compile(hub).shuffle(seed=1).select(range(5)).with_transform(transform_rows))


@WORKERS
@pytest.mark.parametrize("is_batched", [False, True])
def test_webdataset(tmp_path, is_batched, num_workers):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number, file in enumerate(list_jpegs(6)):
                member = tarfile.TarInfo(f"{shard}{number}.jpg")
                member.size = len(file)
                archive.addfile(member, io.BytesIO(file))
    dataset = webdataset.WebDataset(f"{tmp_path}/{{0..1}}.tar", shardshuffle=False)
    dataset = dataset.decode("pil").to_tuple("jpg", "__key__").map_tuple(STEPS, str)
    assert_compiled(compile(dataset))

    dataset, size = (dataset.batched(3), None) if is_batched else (dataset, 3)
    assert_same_batches(dataset, batch_size=size, num_workers=num_workers)


@pytest.mark.parametrize("use_prefetcher", [False, True])
def test_timms_dataset_and_loader(tmp_path, use_prefetcher):
    (tmp_path / "all").mkdir()
    for number, file in enumerate(list_jpegs()):
        (tmp_path / f"all/{number}.jpg").write_bytes(file)

    def read(dataset):
        torch.manual_seed(0)
        options = {"use_prefetcher": use_prefetcher, "device": torch.device("cpu")}
        return list(timm.data.create_loader(dataset, (3, 64, 64), 4, True, **options))

    compiled = compile(timm.data.create_dataset("", str(tmp_path)))

    assert_equal(read(compiled), read(timm.data.create_dataset("", str(tmp_path))))
    assert ("RandomResizedCropAndInterpolation", "compiled") in list_inner(compiled.explain())


def assert_trains_alike(train):
    """`train` takes a Dataset of dicts, and a function that it calls with each step's images."""
    dataset = open_photos(lambda image: {"pixel_values": STEPS(image), "labels": 0})
    expected, actual = [], []
    for source, batches in ((dataset, expected), (compile(dataset), actual)):
        torch.manual_seed(0)
        train(source, batches.append)

    assert len(actual) == 6
    assert_equal(actual, expected)
    assert all(map(is_in_block, actual))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    import lightning

    def train(dataset, note):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                note(batch["pixel_values"])
                return (batch["pixel_values"] * self.weight).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
        trainer.fit(Model(), DataLoader(dataset, 4, shuffle=True, num_workers=2))

    assert_trains_alike(train)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    def train(dataset, note):
        class Model(torch.nn.Linear):
            def forward(self, pixel_values, labels):
                note(pixel_values)
                return {"loss": super().forward(pixel_values).mean()}

        options = {"per_device_train_batch_size": 4, "dataloader_num_workers": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, save_strategy="no", report_to=[], **options
        )
        transformers.Trainer(Model(64, 1), arguments, train_dataset=dataset).train()

    try:
        assert_trains_alike(train)
    finally:
        pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)


TWO_RANKS = """
import torch
import torchvision.transforms as T
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from ffcv_bridge import compile

accelerator = Accelerator(cpu=True)
plain = ImageFolder("photos", T.Compose([T.RandomResizedCrop(64), T.ToTensor()]))
runs = []
for dataset in (plain, compile(plain)):
    torch.manual_seed(0)
    loader = accelerator.prepare(DataLoader(dataset, 3, shuffle=True, num_workers=1))
    runs.append([accelerator.gather(part) for batch in loader for part in batch])
if accelerator.is_main_process:
    print(all(map(torch.equal, *runs)), sorted(torch.cat(runs[1][1::2]).tolist()))
accelerator.end_training()
"""


@pytest.mark.slow
def test_accelerate_on_two_ranks(tmp_path):
    for number, file in enumerate(list_jpegs()):
        (tmp_path / f"photos/{number}").mkdir(parents=True)
        (tmp_path / f"photos/{number}/photo.jpg").write_bytes(file)
    (tmp_path / "train.py").write_text(TWO_RANKS)

    assert f"True {list(range(12))}" in run_on_two_ranks("train.py", folder=tmp_path)
