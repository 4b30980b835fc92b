"""The kernel that mixes a batch's images rounds as torch does, in every dtype."""

import numpy as np
import pytest
import torch

from ffcv_bridge.compiler.ir.batch_mixes import MixLog
from ffcv_bridge.compiler.kernels.colour.mix_batch import mix_images
from ffcv_bridge.compiler.kernels.vm.elements import list_elements

PARTNERS = [2, 0, 1, 4, 3]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", list(list_elements()), ids=str)
def test_blends_and_pasted_boxes_match_torch(dtype, memory_format):
    values = np.random.default_rng(0).uniform(0, 255, (5, 3, 7, 41))
    images = torch.from_numpy(values).to(dtype, memory_format=memory_format)
    floats = images.float() if dtype == torch.uint8 else images
    blended = floats * 0.375 + floats[PARTNERS] * 0.625
    expected = blended.round().byte() if dtype == torch.uint8 else blended
    expected[1] = images[1]
    expected[1, :, 2:5, 3:30] = images[0, :, 2:5, 3:30]
    log = MixLog(tuple(images.shape), dtype, images.device)
    log.pair(np.array(PARTNERS))
    log.blend([0, 2, 3, 4], 0.375)
    log.paste(1, 2, 5, 3, 30)

    for share in (slice(0, 2), slice(2, 5)):
        mix_images(images, log.mixes, share)

    assert images.equal(expected)
