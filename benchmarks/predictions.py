"""Measures how often a pretrained model predicts the same from our pixels and a DataLoader's.

The photos are stored without loss. Their names start with their ImageNet class, as in `004_x.JPEG`.
timm downloads the model from the Hugging Face hub.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from ffcv import DatasetWriter
from ffcv.fields import RGBImageField
from ffcv.fields.decoders import CenterCropRGBImageDecoder
from PIL import Image

from benchmarks.recipes import finish_in_ffcv
from ffcv_bridge import Loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    options = parser.parse_args()
    paths = sorted(options.photos.iterdir())
    photos = [Image.open(path).convert("RGB") for path in paths]
    classes = torch.tensor([int(path.name.partition("_")[0]) for path in paths])

    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        path, field = f"{folder}/photos.beton", {"image": RGBImageField("raw")}
        writer = DatasetWriter(path, field, page_size=1 << 27, num_workers=1)
        writer.from_indexed_dataset([(np.asarray(photo),) for photo in photos])
        model = timm.create_model(options.model, pretrained=True).eval()
        settings = timm.data.resolve_model_data_config(model)
        transform = timm.data.create_transform(**settings)
        decoder = CenterCropRGBImageDecoder(settings["input_size"][1:], settings["crop_pct"])

        def load(*steps):
            return Loader(path, 32, drop_last=False, pipelines={"image": list(steps)})

        loaders = {
            "DataLoader": torch.utils.data.DataLoader([(transform(it),) for it in photos], 32),
            "ffcv_bridge": load(transform),
            "FFCV's centre-crop decoder": load(decoder, *finish_in_ffcv()),
        }
        logits = {name: torch.cat([model(x) for (x,) in each]) for name, each in loaders.items()}

    print(f"| Of {len(paths)} | Same top-1 | Right | Largest change of a logit |\n{'|---' * 4}|")
    for name, own in logits.items():
        same, right = (own.argmax(1) == it for it in (logits["DataLoader"].argmax(1), classes))
        change = (own - logits["DataLoader"]).abs().max()
        print(f"| {name} | {same.sum()} | {right.sum()} | {change:.2g} |")


if __name__ == "__main__":
    main()
