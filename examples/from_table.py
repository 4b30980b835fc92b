"""Classification from a CSV table of paths and class names, in torch's own `DataLoader`.

ffcv-bridge write files/labels.csv table.beton --shuffle
"""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from torch.utils.data import DataLoader

from ffcv_bridge import Dataset

dataset = Dataset("table.beton", T.Compose([T.RandomResizedCrop(48, (0.6, 1)), T.ToTensor()]))
loader = DataLoader(dataset, 32, shuffle=True)

torch.manual_seed(0)
model = toy.make_classifier(len(dataset.classes))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
