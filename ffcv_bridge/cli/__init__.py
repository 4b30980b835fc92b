"""The `ffcv-bridge` command. Heavy imports are deferred until a subcommand needs them."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm
from typer import Argument, Option

from ffcv_bridge.utils.errors import Error
from ffcv_bridge.utils.installation import find_remedy

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Dataset = Annotated[Path, Argument(help="A .beton file.", exists=True, dir_okay=False)]
Data = Annotated[
    str,
    Argument(
        help="A .beton file. Or file.py:name or module:name, of a torch Dataset, a DataLoader, or "
        "a function without arguments that returns one."
    ),
]
Pipeline = Annotated[
    str | None,
    Argument(
        help="For a .beton file: file.py:name or module:name, of a transform, a list of steps, a "
        "Joint, a dict of pipelines, or a function without arguments that returns one of these."
    ),
]
Workers = Annotated[int, Option(help="By default, one for each core.", min=0, show_default=False)]
Picture = Annotated[Path, Option("--picture", "-o", help="Where to save the preview.")]
Seconds = Annotated[float, Option(help="How long to time each loader.", min=0)]


@app.callback()
def _take_options(
    traceback: Annotated[bool, Option("--traceback", help="Show where an error arose.")] = False,
) -> None:
    """Any transform, anywhere in an FFCV pipeline."""


@app.command()
def write(
    source: Annotated[
        list[Path],
        Argument(help="A folder of class folders, a .csv table, COCO's .json, or .tar shards."),
    ],
    out: Annotated[Path, Argument(help="The .beton file to write.")],
    masks: Annotated[
        Path | None, Option(help="The masks' folder. It may be that of the images.")
    ] = None,
    mask_suffix: Annotated[
        str | None, Option(help="How the masks' names end, if there are several kinds.")
    ] = None,
    images: Annotated[
        Path | None, Option(help="The images' folder, if it is not that of the .csv or .json.")
    ] = None,
    image_column: Annotated[
        str | None,
        Option(help="The table's column of paths, by default image. For shards, an extension."),
    ] = None,
    label_column: Annotated[
        list[str] | None,
        Option(help="The table's column of labels. By default, label. Repeat it for several."),
    ] = None,
    label_separator: Annotated[
        str | None, Option(help="What separates several labels in one cell.")
    ] = None,
    field: Annotated[
        list[str] | None, Option(help="A field to store. Repeat it for each one.")
    ] = None,
    classes: Annotated[
        Path | None,
        Option(help="Number the classes as this .beton or .classes.json does, such as train's."),
    ] = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Store samples in random order.")] = False,
    seed: Annotated[int, Option(help="Decides the order of --shuffle.", min=0)] = 0,
    max_side: Annotated[
        int | None, Option(help="Shrink images to this longest side.", min=1)
    ] = None,
    quality: Annotated[
        int | None,
        Option(help="Compress as JPEG. By default, nothing is compressed again.", min=1, max=100),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Store uncompressed pixels.")] = False,
    to_rgb: Annotated[
        bool, Option("--to-rgb", help="Convert to 8-bit RGB even if that loses alpha or bits.")
    ] = False,
    keep_original: Annotated[
        bool, Option("--keep-original", help="Store the image files, in their own mode and depth.")
    ] = False,
    exif: Annotated[
        bool | None,
        Option(
            "--exif/--no-exif",
            help="Turn images upright. By default they are, and annotations in doubt are an error.",
            show_default=False,
        ),
    ] = None,
    scale_invariant: Annotated[
        list[str] | None,
        Option(help="A field that fits the image at any size. Repeat it for each one."),
    ] = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Skip unreadable images instead of stopping.")
    ] = False,
    workers: Workers = 0,
) -> None:
    """Turn folders, a table, COCO annotations or tar shards into a dataset."""
    from ffcv_bridge.beton.reading.classes import find_classes_file
    from ffcv_bridge.beton.writing.write import check_destination, write
    from ffcv_bridge.cli.inspection import describe_classes
    from ffcv_bridge.cli.sources import SourceOptions, load_classes, open_paths

    check_destination(out)  # Before a large source is scanned.
    options = SourceOptions(masks, mask_suffix, images, image_column, label_column, label_separator)
    names = load_classes(classes) if classes else None
    written = write(
        open_paths(source, options, field or None, names or ()),
        out,
        fields=field or None,
        classes=names,
        shuffle=shuffle,
        seed=seed,
        max_side=max_side,
        quality=quality,
        raw=raw,
        to_rgb=to_rgb,
        keep_original=keep_original,
        apply_exif=exif,
        scale_invariant=scale_invariant or (),
        on_error="skip" if skip_unreadable else "raise",
        num_workers=workers,
        progress=sys.stderr.isatty(),
    )
    print(f"Wrote {written.samples:,} images to {out} ({out.stat().st_size / 1e6:,.1f} MB).")
    print(
        f"JPEGs kept as they were: {written.kept:,}. Cleaned of stray bytes: {written.cleaned:,}. "
        f"Uncompressed: {written.uncompressed:,}. Unreadable, and left out: {written.skipped:,}."
    )
    if written.classes is not None:
        print(f"{describe_classes(written.classes)}. They are listed in {find_classes_file(out)}.")


@app.command()
def index(
    file: Dataset,
    custom_field: Annotated[
        list[str] | None,
        Option(help="NAME=file.py:Class or NAME=module:Class. Repeat it for each custom field."),
    ] = None,
    workers: Workers = 0,
) -> None:
    """Write FILE.index, for faster decoding and for checksums. The dataset is left as it is."""
    from ffcv_bridge.beton.writing.indexing import write_index
    from ffcv_bridge.cli.pipelines import load_custom_fields

    classes = load_custom_fields(custom_field or [])
    indexed = write_index(file, workers, progress=sys.stderr.isatty(), custom_fields=classes)
    size = indexed.path.stat().st_size
    share = size / file.stat().st_size
    print(f"Wrote {indexed.path} ({size / 1e3:,.0f} kB, {share:.1%} of the dataset).")
    print(f"Intact JPEGs: {indexed.jpegs:,}. With seek points: {indexed.seekable:,}.")
    if indexed.damaged:
        warnings.warn(
            f"JPEGs that cannot be decoded: {indexed.damaged:,}. `inspect --verify` lists them.",
            stacklevel=1,
        )


@app.command()
def inspect(
    file: Dataset,
    verify: Annotated[
        bool, Option("--verify", help="Read every sample, and list the damaged ones.")
    ] = False,
) -> None:
    """Show a dataset's fields, counts and sizes."""
    from ffcv_bridge.cli.inspection import run_inspect

    raise typer.Exit(not run_inspect(file, verify))


@app.command()
def preview(
    data: Data,
    pipeline: Pipeline = None,
    picture: Picture = Path("preview.png"),
    samples: Annotated[int, Option(help="Samples to show, one per row.", min=1, max=64)] = 6,
    draws: Annotated[int, Option(help="Random draws for each sample.", min=1, max=32)] = 5,
    seed: Annotated[int, Option(help="Chooses the samples and the draws.", min=0)] = 0,
) -> None:
    """Save a picture of a Dataset's samples, or of stored ones next to a pipeline's output."""
    from ffcv_bridge.cli.pipelines import load_dataset, load_pipelines

    if pipeline is None:
        from ffcv_bridge.cli.torch_datasets import preview_dataset

        preview_dataset(load_dataset(data), picture, samples, draws, seed)
    else:
        from ffcv_bridge.cli.preview import run_preview

        run_preview(Path(data), load_pipelines(Path(data), pipeline), picture, samples, draws, seed)


@app.command()
def bench(
    data: Data,
    pipeline: Pipeline = None,
    batch_size: Annotated[int, Option(min=1)] = 64,
    workers: Workers = 0,
    seconds: Seconds = 5.0,
) -> None:
    """Time compile(dataset) or a pipeline against a plain DataLoader."""
    from ffcv_bridge.cli.pipelines import load_dataset, load_pipelines

    if pipeline is None:
        from ffcv_bridge.cli.torch_datasets import bench_dataset

        bench_dataset(load_dataset(data), batch_size, workers, seconds)
    else:
        from ffcv_bridge.cli.bench import run_bench

        run_bench(Path(data), load_pipelines(Path(data), pipeline), batch_size, workers, seconds)


@app.command()
def doctor() -> None:
    """Check the installation, and say how to fix any problem."""
    from ffcv_bridge.cli.doctor import run_doctor

    raise typer.Exit(not run_doctor())


@app.command()
def demo(
    folder: Annotated[
        Path | None, Argument(help="A folder of photos. By default, scikit-image's.")
    ] = None,
    picture: Picture = Path("demo.png"),
    seconds: Seconds = 4.0,
) -> None:
    """Run write, bench and preview on some photos and a mixed pipeline."""
    from ffcv_bridge.cli.demo import run_demo

    run_demo(folder, picture, seconds)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user error is printed as one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import checks online for updates.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            return app(arguments, "ffcv-bridge", standalone_mode=False) or 0
    except Exception as error:
        if (message := _describe_user_error(error)) is None or arguments[0] == "--traceback":
            raise
        _print_message("Error", message)
        return getattr(error, "exit_code", 1)
    finally:
        signal.signal(signal.SIGTERM, handler)


def _describe_user_error(error: Exception) -> str | None:
    if isinstance(error, Error):
        return error.cli_message
    if hasattr(error, "format_message"):  # A usage error from Typer.
        text = error.format_message()
        return f"{text}{'' if text.endswith(('.', '?')) else '.'} See `ffcv-bridge --help`."
    if isinstance(error, ImportError) or "shared object" in str(error):
        cause = str(error.__cause__ or error)
        return f"{cause}. {find_remedy(cause)}"
    if isinstance(error, OSError):
        return f"{error.strerror or error}" + (f": {error.filename}" if error.filename else ".")
    return str(error) if isinstance(error, ValueError) else None


def _show_warning(shown: set[str], message: object, *_: object, **__: object) -> None:
    """Print each warning once, although a command may open its dataset several times."""
    if (text := str(message)) not in shown:
        shown.add(text)
        _print_message("Warning", text)


def _print_message(kind: str, message: str) -> None:
    tqdm.write(f"{kind}: {' '.join(map(str.strip, message.splitlines()))}", sys.stderr)
