"""Matching images and captions from tar shards. A tokenizer takes each batch's strings.

ffcv-bridge write files/shard-0.tar files/shard-1.tar captions.beton
"""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from torch import nn

from ffcv_bridge import Decode, Loader, wrap


def tokenize(captions):
    tokens = [torch.tensor(list(caption.encode())) for caption in captions]
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True)


pipelines = {
    "image": [T.RandomResizedCrop(48, (0.6, 1)), T.ToTensor()],
    "caption": [Decode(), wrap(tokenize, input="list")],
}
loader = Loader("captions.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

torch.manual_seed(0)
see, read = toy.make_classifier(8), nn.EmbeddingBag(256, 8, mode="sum", padding_idx=0)
optimizer = torch.optim.Adam([*see.parameters(), *read.parameters()], 0.01)
for epoch in range(3):
    losses = []
    for images, tokens in loader:
        similarities = see(images) @ read(tokens).T
        losses.append(toy.learn(optimizer, F.cross_entropy(similarities, torch.arange(32))))
    toy.report(epoch, losses)
