"""`compile` gives a plain callable."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from support.loading import finish_script, first_batch, start_script
from support.releases import LAZY_TENSORS
from support.tracing import assert_equal, assert_invisible, is_lazy, list_inner, make_photo
from torchvision.transforms import v2

from ffcv_bridge import compile
from ffcv_bridge.lazy.hooks.patching import is_hooked
from ffcv_bridge.lazy.tensor import LazyTensor

STEPS = T.Compose([T.Resize(30), T.CenterCrop(24), T.ToTensor()])


def test_a_composition_is_compiled():
    steps = assert_invisible(STEPS).explain().steps

    assert [step.name for step in steps] == ["Resize", "CenterCrop", "ToTensor"]
    assert {step.runs for step in steps} == {"compiled"}


def test_it_takes_the_transforms_own_arguments(tmp_path):
    make_photo().save(tmp_path / "photo.jpg")
    aug, array = A.Compose([A.CenterCrop(9, 9)]), np.array(make_photo())
    tensor, on_tensors = T.ToTensor()(array), T.Compose([T.CenterCrop(9), T.Normalize(0.5, 0.5)])

    assert_equal(
        compile(aug)(image=array, mask=array[..., 0]), aug(image=array, mask=array[..., 0])
    )
    assert_equal(compile(on_tensors)(tensor), on_tensors(tensor), 1e-6)
    with Image.open(tmp_path / "photo.jpg") as file:
        assert_equal(compile(STEPS)(file), STEPS(file))


@dataclass
class Sample:
    views: list


def test_results_hold_plain_images():
    result = compile(lambda image: Sample([ImageOps.invert(image)]))(make_photo())

    assert type(result.views[0]) is Image.Image


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_it_can_be_copied(clone):
    assert_equal(clone(compile(STEPS))(make_photo()), STEPS(make_photo()))


def test_draws_follow_torchs_seed():
    compiled = compile(T.Compose([T.RandomResizedCrop(9), T.ColorJitter(0.5)]))

    def run(seed):
        torch.manual_seed(seed)
        return [apply() for _ in range(3)]

    def apply():
        return compiled(make_photo()).tobytes()

    assert run(1) == run(1)
    assert len({*run(1), *run(2)}) == 6
    assert not any(step.reason for step in compiled.explain().steps)


@pytest.mark.parametrize("mode", ["L", "P", "I"])
def test_a_dataset_can_give_an_image_and_its_mask_one_seed(mode):
    steps = T.Compose([T.RandomCrop(9), T.RandomHorizontalFlip()])
    on_image, on_mask = compile(steps), T.Compose([compile(steps)])
    grey = make_photo(mode="L")

    for seed in range(8):
        torch.manual_seed(seed)
        image = on_image(grey.convert("RGB"))
        torch.manual_seed(seed)
        mask = on_mask(grey.convert(mode))

        assert np.array_equal(np.array(image)[..., 0], mask)


def test_its_attributes_are_the_transforms():
    compiled = compile(T.Compose([T.CenterCrop(9)]))

    compiled.transforms = [*compiled.transforms, T.Pad(1)]
    compiled.transforms[0].size = 5, 5

    assert compiled(make_photo()).size == (7, 7)


def test_own_steps_in_a_composition_are_explained():
    in_numpy = T.Lambda(lambda image: Image.fromarray(255 - np.array(image)))
    plan = assert_invisible(T.Compose([T.Resize(9), in_numpy, ImageOps.invert])).explain()

    runs = {step.name: step.runs for step in plan.steps}
    assert runs == {"Lambda, invert": "python", "Resize": "compiled"}


def test_threads_can_share_it():
    images = [make_photo(width) for width in range(31, 95)] * 4

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compile(lambda image: STEPS(ImageOps.invert(image))), images))

    assert_equal(results, [STEPS(ImageOps.invert(image)) for image in images])


@LAZY_TENSORS
def test_other_threads_get_the_librarys_own_results():
    def code(image):
        with ThreadPoolExecutor(1) as pool:
            return is_lazy(STEPS(image)), is_lazy(pool.submit(STEPS, other).result())

    other = make_photo()

    assert compile(code)(make_photo()) == (True, False)
    assert not is_lazy(STEPS(make_photo()))


def test_hooked_functions_keep_their_identity_signature_and_pickle():
    compile(STEPS)(make_photo())

    for function in (T.functional.to_tensor, ImageOps.invert, v2.functional.resize_image):
        assert is_hooked(function)
        assert pickle.loads(pickle.dumps(function)) is function
        assert "args" not in inspect.signature(function).parameters


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_still_compiles_the_libraries():
    compile(STEPS)(make_photo())
    tensor = T.ToTensor()(make_photo())
    steps = torch.nn.Sequential(T.Resize([20]), T.GaussianBlur(3, 1.0), T.Normalize([0.4], [0.2]))
    scripted, resize = torch.jit.script(steps), torch.jit.script(v2.functional.resize_image)

    assert_equal(scripted(tensor), steps(tensor))
    assert_equal(resize(tensor, [9, 9]), v2.functional.resize_image(tensor, [9, 9]))
    assert_invisible(lambda image: scripted(STEPS(image)))
    traced = torch.jit.trace(torch.nn.ReLU(), tensor)
    assert_invisible(lambda image: traced(STEPS(image)))


@pytest.mark.slow
@LAZY_TENSORS
def test_torch_compile_still_traces_the_libraries_whole():
    compile(STEPS)(make_photo())
    tensor = T.ToTensor()(make_photo())

    def code(tensor):
        return v2.functional.resize_image(v2.functional.adjust_contrast_image(tensor, 2), [9, 9])

    assert_equal(torch.compile(code, backend="eager", fullgraph=True)(tensor), code(tensor))
    for step in (T.Resize([9, 9]), v2.Compose([v2.Resize((9, 9)), v2.Normalize([0.4], [0.2])])):
        assert_equal(torch.compile(step, backend="eager", fullgraph=True)(tensor), step(tensor))


@pytest.mark.slow
def test_traced_code_can_call_a_function_of_torch_compile(monkeypatch):
    monkeypatch.setattr(LazyTensor, "is_allowed", LazyTensor.is_allowed)
    double = torch.compile(lambda tensor: tensor * 2, backend="eager", fullgraph=True)

    for _ in range(6):
        assert_invisible(lambda image: double(STEPS(image)))


def test_a_loader_takes_it(data):
    assert_equal(first_batch(data.photos, [compile(STEPS)]), first_batch(data.photos, [STEPS]))


def test_your_own_code_can_hold_it():
    inner = compile(STEPS)

    plan = assert_invisible(lambda it: inner(it)).explain()

    assert [runs for _, runs in list_inner(plan)] == ["compiled"] * 3


def test_a_list_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="pass a Compose"):
        compile([T.ToTensor()])


IN_OTHER_LOADERS = """
    import multiprocessing, sys, threading
    import torch, torchvision.transforms as T
    from PIL import Image
    from torch.utils.data import DataLoader
    from torchvision.datasets import FakeData
    from ffcv_bridge import compile

    class Views:
        def __init__(self):
            self.view = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor()])

        def __call__(self, image):
            return torch.cat([self.view(image), self.view(image.rotate(90))])

    if __name__ == "__main__":
        compiled = compile(Views())
        compiled(Image.new("RGB", (30, 30)))
        assert threading.active_count() == 1 and not multiprocessing.active_children()

        def load(transform, **options):
            return next(iter(DataLoader(FakeData(8, (3, 30, 40), 2, transform), 8, **options)))[0]

        for method in ("fork", "spawn"):
            actual = load(compiled, num_workers=1, multiprocessing_context=method)
            assert torch.equal(actual, load(Views()))

        import ffcv
        from ffcv.fields.decoders import SimpleRGBImageDecoder
        from ffcv_bridge import wrap

        def load_stock(operation):
            pipelines = {"image": [SimpleRGBImageDecoder(), operation], "label": None}
            return [it.clone() for (it,) in ffcv.Loader(sys.argv[1], 8, 1, pipelines=pipelines)][0]

        expected = load_stock(wrap(Views(), compile=False))
        assert torch.equal(load_stock(wrap(compiled)), expected)
        assert torch.equal(load_stock(wrap(Views())), expected)
        print("equal")
"""


@pytest.mark.slow
def test_it_works_in_a_data_loader_and_in_the_stock_loader(data, tmp_path):
    assert "equal" in finish_script(start_script(tmp_path, IN_OTHER_LOADERS, data.small.path))


def test_a_large_array_is_read_in_place_and_may_change_afterwards():
    steps = A.Compose([A.CenterCrop(9, 9), A.Normalize(), ToTensorV2()])

    def code(array):
        result = steps(image=array)["image"]
        array[:] = 0
        return result

    assert_invisible(code, lambda: np.full((1000, 1000, 3), 77, np.uint8), 1e-6)


def test_a_small_part_of_a_large_real_image_is_left_to_pillow():
    def code(image):
        return [is_lazy(image.resize((8, 8), box=box)) for box in ((0, 0, 9, 9), None)]

    assert compile(code)(make_photo()) == [False, True]
