"""Lists the transforms that had readers in release 5ea950d. Never add to these lists.

A saved state must resume with the same draws, and draws depend on how the planner splits up a
composition. So it splits by these lists, and gives salts of their own to the parts that only later
readers let it compile.
"""

from typing import Any

from ffcv_bridge.adapters.registry import find_adapter

_CLASSES = {
    "albumentations": """
        Affine CenterCrop CoarseDropout ColorJitter Crop GaussianBlur HorizontalFlip
        HueSaturationValue LongestMaxSize NoOp Normalize Pad PadIfNeeded RandomBrightnessContrast
        RandomCrop RandomResizedCrop RandomRotate90 RandomSizedCrop Resize Rotate ShiftScaleRotate
        SmallestMaxSize ToFloat ToGray ToTensorV2 Transpose VerticalFlip
        Compose OneOf RandomOrder Sequential SomeOf
    """,
    "timm.data": """
        AugmentOp CenterCropOrPad MaybePILToTensor MaybeToTensor RandomCropOrPad RandomErasing
        RandomResizedCropAndInterpolation ResizeKeepRatio TrimBorder
        AutoAugment RandAugment
    """,
    "torch": "Identity Sequential",
    "torchvision.transforms": """
        AutoAugment CenterCrop ColorJitter ConvertImageDtype GaussianBlur Grayscale Identity
        Normalize PILToTensor Pad RandAugment RandomAdjustSharpness RandomAffine RandomAutocontrast
        RandomCrop RandomEqualize RandomErasing RandomGrayscale RandomHorizontalFlip RandomInvert
        RandomPosterize RandomResizedCrop RandomRotation RandomSolarize RandomVerticalFlip Resize
        ToDtype ToImage ToPILImage ToPureTensor ToTensor TrivialAugmentWide
        Compose RandomApply RandomChoice RandomOrder
    """,
}


def had_first_reader(transform: Any) -> bool:
    """Whether that release could read or split the transform. Its children are not considered."""
    # It took anything with children and a box format for a Compose that converts boxes.
    if hasattr(transform, "transforms") and getattr(transform, "processors", None):
        return False
    return type(transform).__name__ in _CLASSES.get(find_adapter(transform).package, "").split()
