"""Masks and boxes stay aligned with their image, or the pipeline is refused."""

import random

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from ffcv.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support.loading import assert_same, load_only
from support.scenes import CLASSES, SCENES, with_palette
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import Dataset, Decode, Joint, PipelineError, TransformError, Views, wrap, write

AS_LIST = wrap(list, input="list")
SAME_SIZE = [1] * 4


def with_boxes(*steps, format="pascal_voc"):
    return A.Compose(steps, bbox_params=A.BboxParams(format))


def load(data, member, before=(), after=(), indices=SAME_SIZE):
    if member == "target":
        joint = Joint(lambda image, target: (image, target))
    else:
        joint = Joint(with_boxes(A.NoOp()) if member == "boxes" else A.NoOp())
    pipelines = {"image": [*before, joint.image, *after], member: [getattr(joint, member)]}
    return load_only(data.scenes, pipelines, indices=indices)


def flip_sometimes(image):
    return ImageOps.mirror(image) if random.random() < 0.2 else image


def flip_batch(batch):
    return batch[:, ::-1] if random.random() < 0.5 else batch


def spoil_colours(image):
    image = ImageEnhance.Contrast(ImageOps.equalize(image)).enhance(random.uniform(0.2, 3))
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 4)))
    image.paste(0, (left := random.randrange(20), top := random.randrange(20), left + 9, top + 9))
    return ImageOps.solarize(image) if random.random() < 0.3 else image


RANDOM_MOVES = {
    "v1 flip": T.RandomHorizontalFlip(0.01),
    "slight rotation": v2.RandomRotation(0.5),
    "crop": A.RandomCrop(50, 50),
    "policy": T.RandAugment(),
    "kornia": K.RandomAffine(30),
    "FFCV's flip": F.RandomHorizontalFlip(),
    "function": flip_sometimes,
    "batch function": wrap(flip_batch, per_sample=False),
}
FIXED_MOVES = {
    "resize": T.Resize(16),
    "resize to the first size": T.Resize(SCENES[1].mask.shape),
    "decoder": CenterCropRGBImageDecoder((32, 32), 1),
    "mirror": ImageOps.mirror,
    "roll": lambda image: np.roll(image, 4, axis=1),
}


@pytest.mark.parametrize("member", ["boxes", "target"])
@pytest.mark.parametrize("name", FIXED_MOVES)
def test_geometry_before_the_image_is_refused_beside_boxes(data, member, name):
    with pytest.raises(
        PipelineError, match=rf"before \.image, so field '{member}'.*inside the Joint"
    ):
        load(data, member, before=[FIXED_MOVES[name]])


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("name", RANDOM_MOVES)
def test_random_geometry_outside_the_joint_is_refused(data, where, name):
    for member in ("boxes", "mask"):
        with pytest.raises(PipelineError, match=f"inside the Joint, not {where} it"):
            load(data, member, **{where: [RANDOM_MOVES[name]]})


class CountBatches:
    count = 0

    def __call__(self, batch):
        self.count += 1
        return batch


def test_following_a_mark_leaves_the_state_of_a_batch_function_alone(data):
    counter = CountBatches()
    loader = load(data, "mask", after=[wrap(counter, per_sample=False)])

    for _ in range(2):
        list(loader)

    assert counter.count == 2


def test_a_crop_decoder_is_refused_even_at_the_masks_size(data):
    with pytest.raises(PipelineError, match="moves pixels before"):
        load(data, "mask", before=[RandomResizedCropRGBImageDecoder(SCENES[1].mask.shape)])


def test_a_mask_must_not_move_alone_either(data):
    joint = Joint(A.NoOp())
    with pytest.raises(PipelineError, match=r"after \.mask, so field 'image'"):
        load_only(data.scenes, {"image": [joint.image], "mask": [joint.mask, A.VerticalFlip()]})


def test_a_second_joint_must_take_the_boxes_too(data):
    with pytest.raises(PipelineError, match=r"after \.image, so field 'boxes'"):
        load(data, "boxes", after=[Joint(A.HorizontalFlip()).image])


def test_a_function_that_shrinks_only_later_images_is_refused_at_those(data):
    def shrink_large(image):
        return image.reduce(2) if image.height > 70 else image

    loader = load(data, "boxes", [shrink_large], [AS_LIST], indices=[1] * 300 + [3])

    with pytest.raises(
        TransformError, match="sample 3 is 41 x 50 pixels here, but 81 x 100 before"
    ):
        list(loader)


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize(
    "steps",
    [
        [spoil_colours],
        [T.ColorJitter(0.5, 0.5), T.GaussianBlur(9), T.ToTensor(), T.RandomErasing()],
        [A.Downscale(p=1), A.RandomFog(p=1)],
        [K.ColorJiggle(0.5, 0.5), K.RandomMotionBlur(3, 35, 0.5)],
        [lambda image: np.random.default_rng().permutation(np.array(image), axis=2)],
    ],
)
@pytest.mark.filterwarnings("ignore:.*same sample and seed")
def test_steps_that_move_nothing_are_accepted(data, steps, where):
    ((_, boxes),) = load(data, "boxes", **{where: steps})

    np.testing.assert_allclose(boxes[0], SCENES[1].boxes, atol=1e-4)


def test_after_the_joint_padding_suits_pixels_and_a_resize_suits_fractions(data):
    pad, resize = T.Pad((0, 0, 30, 30)), T.Resize((20, 20))

    def load_fractions(step):
        joint = Joint(with_boxes(A.NoOp(), format="albumentations"))
        boxes = [lambda boxes: np.divide(boxes, 100), joint.boxes]
        return load_only(data.scenes, {"image": [joint.image, step], "boxes": boxes}, indices=[1])

    assert len(list(load(data, "boxes", after=[pad]))) == len(list(load_fractions(resize))) == 1
    for make in (lambda: load(data, "boxes", after=[resize]), lambda: load_fractions(pad)):
        with pytest.raises(PipelineError, match="moves pixels after"):
            make()


def test_a_further_view_may_move_if_one_stays_aligned(data):
    (((plain, cropped), masks),) = load(data, "mask", after=[Views([], T.RandomCrop(20))])

    assert_same(plain[..., 0], masks)
    assert cropped.shape[1:3] == (20, 20)


def test_an_image_and_its_mask_may_be_resized_alike(data):
    joint, resize = Joint(A.HorizontalFlip()), T.Resize((20, 20), T.InterpolationMode.NEAREST)
    pipelines = {"image": [resize, joint.image], "mask": [Decode(), resize, joint.mask]}

    ((images, masks),) = load_only(data.scenes, pipelines)

    assert_same(images[..., 0], masks)


def list_instances(scene, count=None):
    stack = scene.mask == CLASSES[1 : 1 + len(scene.boxes), None, None]
    if count is None:
        return stack, scene.boxes
    missing = count - len(stack)
    boxes = np.reshape(scene.boxes + [[0] * 4] * missing, (count, 4))
    return np.pad(stack, ((0, missing), (0, 0), (0, 0))), boxes


CROPS = {
    "albumentations": lambda: with_boxes(A.Crop(28, 0, 82, 60), A.Resize(60, 54)),
    "tensors": lambda: with_boxes(A.Crop(28, 0, 82, 60), ToTensorV2(transpose_mask=True)),
    "v2": lambda: v2.Compose([v2.Pad((0, 0, 0, 0)), CropRight(), v2.SanitizeBoundingBoxes()]),
}


class CropRight(v2.Transform):
    def transform(self, value, params):
        return v2.functional.crop(value, 0, 28, 60, 54)

    _transform = transform


@pytest.mark.parametrize("padded_count", [None, 4])
@pytest.mark.parametrize("library", CROPS)
def test_an_instance_mask_is_dropped_with_its_box(tmp_path, library, padded_count):
    records = [(scene.image, *list_instances(scene, padded_count)) for scene in SCENES]
    write(records, tmp_path / "a.beton", fields=["image", "masks", "boxes"])
    joint = Joint(CROPS[library]())
    pipelines = {"image": [joint.image], "masks": [joint.mask, AS_LIST], "boxes": [joint.boxes]}

    ((_, masks, boxes),) = load_only(str(tmp_path / "a.beton"), pipelines)

    for scene, stack, rows in zip(SCENES, masks, boxes, strict=True):
        expected = list_instances(scene)[0][1:, :60, 28:82]
        assert len(rows) == len(expected)
        np.testing.assert_array_equal(stack, expected.astype(np.uint8), strict=True)


def write_pairs(folder, name, make_target):
    write(
        [(scene.image, make_target(scene)) for scene in SCENES],
        folder / "a.beton",
        fields=["image", name],
    )
    return str(folder / "a.beton")


def through_dataset(path, name, transform):
    return [target for _, target in Dataset(path, transforms=transform)]


def through_joint(path, name, transform):
    joint = Joint(transform)
    pipelines = {"image": [joint.image, AS_LIST], name: [joint.target, AS_LIST]}
    return next(iter(load_only(path, pipelines)))[1]


ROUTES = pytest.mark.parametrize("route", [through_dataset, through_joint])
ENLARGE = [
    v2.Resize((150, 170)),
    v2.ColorJitter(0.5),
    v2.ToImage(),
    v2.ToDtype(torch.float32, True),
]


@ROUTES
@pytest.mark.parametrize(
    ("name", "make_mask"),
    [
        ("mask", lambda scene: Image.fromarray(scene.mask)),
        ("target", lambda scene: with_palette(scene.mask)),
        ("segmentation", lambda scene: scene.mask.astype(np.int64)),
    ],
)
@pytest.mark.parametrize("first", [[], [lambda image, mask: (image, mask.copy())]])
def test_v2_gets_a_stored_mask_as_a_mask(tmp_path, route, name, make_mask, first):
    masks = route(write_pairs(tmp_path, name, make_mask), name, v2.Compose(first + ENLARGE))

    for mask, scene in zip(masks, SCENES, strict=True):
        expected = ENLARGE[0](tv_tensors.Mask(scene.mask))
        assert mask.reshape(expected.shape).tolist() == expected.tolist()


def test_v2_gets_the_mask_of_a_dict_as_a_mask(tmp_path):
    records = [
        {"image": scene.image, "mask": Image.fromarray(scene.mask), "id": 3} for scene in SCENES
    ]
    write(records, tmp_path / "a.beton")

    sample = Dataset(tmp_path / "a.beton", transforms=v2.Compose(ENLARGE))[2]

    assert type(sample["mask"]) is tv_tensors.Mask
    assert (sample["mask"].unique().tolist(), sample["id"]) == (CLASSES.tolist(), 3)


@ROUTES
@pytest.mark.parametrize(
    ("name", "make_target", "message"),
    [
        (
            "target",
            lambda scene: [{"bbox": box, "category_id": 1} for box in scene.boxes],
            "the numbers",
        ),
        ("boxes", lambda scene: scene.boxes, "not the numbers in 'boxes'"),
        ("target", lambda it: np.array([4, 6, 24, 30]), "BoundingBoxes"),
        ("target", lambda it: {"x": 3, "y": 4}, "BoundingBoxes"),
        ("gt", lambda scene: Image.fromarray(scene.mask), "'gt' for a photo, but it may be a mask"),
    ],
)
def test_v2_is_refused_what_it_would_spoil(tmp_path, route, name, make_target, message):
    with pytest.raises((PipelineError, TransformError), match=message):
        route(write_pairs(tmp_path, name, make_target), name, v2.Compose(ENLARGE))


@ROUTES
def test_v2_takes_labels_and_boxes_that_a_first_child_marks(tmp_path, route):
    def mark(image, boxes):
        rows, size = torch.tensor(boxes).reshape(-1, 4), image.size[::-1]
        return image, {"boxes": tv_tensors.BoundingBoxes(rows, format="XYXY", canvas_size=size)}

    flip = v2.RandomHorizontalFlip(1)

    labels = route(write_pairs(tmp_path, "label", lambda scene: len(scene.boxes)), "label", flip)
    path = write_pairs(tmp_path, "boxes", lambda scene: scene.boxes)
    targets = route(path, "boxes", v2.Compose([mark, flip]))

    assert list(map(int, labels)) == [len(scene.boxes) for scene in SCENES]
    assert targets[1]["boxes"].tolist() == [[91 - 24, 6, 91 - 4, 30]]
