"""The transforms that are compiled for AlbumentationsX, and how their settings are understood.

This is an allow-list, because a class of the same name may draw or compute something else than in
albumentations. Add a class only once `make test-albumentationsx` has checked its pixels and draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from ffcv_bridge.adapters.albumentations import noise
from ffcv_bridge.adapters.albumentationsx import readers
from ffcv_bridge.adapters.settings import Reader, Settings
from ffcv_bridge.compiler.ir.descriptions import Reading
from ffcv_bridge.compiler.ir.spec import InputSpec


@dataclass(frozen=True)
class Understood:
    """The arguments of one class that we understand. Any other makes its transforms decline."""

    kept: str = ""  # Names that the reader takes as they are, separated by spaces.
    renamed: Mapping[str, str] = field(default_factory=dict)  # To the name that the reader uses.
    required: Mapping[str, object] = field(default_factory=dict)  # The only value that is compiled.
    reader: Reader | None = None  # If the class behaves unlike its namesake in albumentations.

    def read(self, reader: Reader, settings: Settings, given: InputSpec) -> Reading:
        known = {"p", *self.kept.split(), *self.renamed}
        for name in sorted(set(settings.transform.get_transform_init_args_names()) - known):
            if name not in self.required:
                raise settings.get(name).decline()
            settings.get(name).require(self.required[name])
        older = {old: getattr(settings, new) for new, old in self.renamed.items()}
        return reader(settings.override(**older), given)


def _limits(*names: str) -> dict[str, str]:
    return {f"{name}_range": f"{name}_limit" for name in names}


def _without_suffix(*names: str) -> dict[str, str]:
    return {f"{name}_range": name for name in names}


_BORDER = "border_mode fill fill_mask"
_FILTERS = "interpolation mask_interpolation"
_RESIZE = f"{_FILTERS} area_for_downscale"
_WARP = f"{_FILTERS} {_BORDER}"
_PADDED_CROP = f"pad_if_needed pad_position {_BORDER}"
_FULL_RESOLUTION = {"map_resolution_range": (1, 1)}

UNDERSTOOD = {
    # Geometry.
    "Affine": Understood(
        "scale translate_percent translate_px rotate shear keep_ratio balanced_scale "
        f"fit_output rotate_method {_WARP}",
        reader=readers.read_affine,
    ),
    "CenterCrop": Understood(f"height width {_PADDED_CROP}"),
    "Crop": Understood(f"x_min y_min x_max y_max {_PADDED_CROP}", reader=readers.read_crop),
    "CropAndPad": Understood(
        f"px percent keep_size sample_independently {_WARP}",
        required={"px_choices": None, "percent_choices": None},
    ),
    "D4": Understood(required={"group_element": None}),
    "HorizontalFlip": Understood(),
    "LongestMaxSize": Understood(f"max_size max_size_hw {_RESIZE}"),
    "Pad": Understood(f"padding {_BORDER}"),
    "PadIfNeeded": Understood(
        f"min_height min_width pad_height_divisor pad_width_divisor position {_BORDER}"
    ),
    "RandomCrop": Understood(f"height width {_PADDED_CROP}"),
    "RandomResizedCrop": Understood(
        f"size scale ratio sampling_method {_RESIZE}", reader=readers.read_random_resized_crop
    ),
    "RandomRotate90": Understood("group_element group_elements", reader=readers.read_rotate_90),
    "RandomScale": Understood(_RESIZE, _limits("scale")),
    "RandomSizedCrop": Understood(f"min_max_height size w2h_ratio {_RESIZE}"),
    "Resize": Understood(f"height width {_RESIZE}"),
    "Rotate": Understood(f"crop_border rotate_method {_WARP}", {"angle_range": "limit"}),
    "ShiftScaleRotate": Understood(  # It stores these ranges as the settings of an Affine.
        f"shift_range shift_range_x shift_range_y scale_range rotate_range rotate_method {_WARP}",
        reader=readers.read_affine,
    ),
    "SmallestMaxSize": Understood(f"max_size max_size_hw {_RESIZE}"),
    "SquareSymmetry": Understood(required={"group_element": None}),
    "Transpose": Understood(),
    "VerticalFlip": Understood(),
    # Distortions.
    "Downscale": Understood("scale_range interpolation_pair", reader=readers.read_downscale),
    "ElasticTransform": Understood(
        f"displacement_range control_grid_shape {_WARP}", reader=readers.read_elastic
    ),
    "GridDistortion": Understood(
        f"num_steps normalized keypoint_remapping_method {_WARP}",
        _limits("distort"),
        _FULL_RESOLUTION,
        readers.read_grid,
    ),
    "OpticalDistortion": Understood(
        f"mode keypoint_remapping_method {_WARP}",
        _limits("distort"),
        _FULL_RESOLUTION,
        readers.read_distortion,
    ),
    "Perspective": Understood(
        f"scale keep_size fit_output {_WARP}", reader=readers.read_distortion
    ),
    # Colour.
    "AutoContrast": Understood("cutoff ignore", required={"method": "cdf"}),
    "CLAHE": Understood("tile_grid_size", _limits("clip")),
    "ChannelDropout": Understood("channel_drop_range fill"),
    "ChannelShuffle": Understood(required={"channel_order": None}),
    "ColorJitter": Understood(
        renamed=_without_suffix("brightness", "contrast", "saturation", "hue"),
        reader=readers.read_color_jitter,
    ),
    "Equalize": Understood("mode by_channels mask mask_params", reader=readers.read_equalize),
    "HueSaturationValue": Understood(renamed=_limits("hue_shift", "sat_shift", "val_shift")),
    "ImageCompression": Understood("compression_type quality_range"),
    "InvertImg": Understood(),
    "Posterize": Understood("num_bits"),
    "RGBShift": Understood("r_shift_range g_shift_range b_shift_range"),
    "RandomBrightnessContrast": Understood(
        "brightness_by_max",
        _limits("brightness", "contrast") | {"ensure_safe_output": "ensure_safe_range"},
        reader=readers.read_brightness_contrast,
    ),
    "RandomGamma": Understood(renamed=_limits("gamma")),
    "RandomToneCurve": Understood("scale per_channel"),
    "Solarize": Understood("threshold_range"),
    "ToGray": Understood("num_output_channels method"),
    "ToSepia": Understood(),
    # Filters, noise and dropout.
    "Blur": Understood(renamed=_limits("blur")),
    "CoarseDropout": Understood(
        "num_holes_range hole_height_range hole_width_range fill fill_mask"
    ),
    "Emboss": Understood(renamed=_without_suffix("alpha", "strength")),
    "Erasing": Understood("scale ratio fill fill_mask"),
    "GaussNoise": Understood("std_range mean_range per_channel"),
    "GaussianBlur": Understood(
        "sigma_z_range blur_z_range",  # These have no effect in the required mode.
        _limits("blur", "sigma"),
        {"volume_mode": "slice"},
        readers.read_gaussian_blur,
    ),
    "GridDropout": Understood(
        "ratio random_offset unit_size_range holes_number_xy shift_xy fill fill_mask",
        reader=partial(noise.read_grid_dropout, includes_end=True),
    ),
    "ISONoise": Understood(renamed=_without_suffix("color_shift", "intensity")),
    "MedianBlur": Understood(renamed=_limits("blur")),
    "MotionBlur": Understood("allow_shifted angle_range direction_range", _limits("blur")),
    "MultiplicativeNoise": Understood("multiplier per_channel elementwise"),
    "Sharpen": Understood(
        "kernel_size sigma", _without_suffix("alpha", "lightness"), {"method": "kernel"}
    ),
    "UnsharpMask": Understood(
        "threshold",
        _limits("blur", "sigma") | _without_suffix("alpha"),
        reader=readers.read_unsharp_mask,
    ),
    # Conversions. A look-up table is built by calling the transform, so it includes any clipping.
    "NoOp": Understood(),
    "Normalize": Understood("mean std max_pixel_value normalization clip_range"),
    "ToFloat": Understood("max_value"),
    "ToTensorV2": Understood("transpose_mask", reader=readers.read_to_tensor),
}


def translate_readers(older: Mapping[str, Reader]) -> dict[str, Reader]:
    """Return the readers for AlbumentationsX, given those for albumentations."""
    return {
        name: partial(settings.read, settings.reader or older[name])
        for name, settings in UNDERSTOOD.items()
    }
