"""The `ffcv-bridge` command. Heavy imports wait until a command needs them."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Any transform, anywhere in an FFCV pipeline."""


@app.command()
def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="A folder of photos. By default, those that come with scikit-image.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    picture: Annotated[
        Path, typer.Option(help="Where to save the picture of a batch.", dir_okay=False)
    ] = Path("demo.png"),
    seconds: Annotated[float, typer.Option(help="How long to time each loader.", min=0)] = 4.0,
) -> None:
    """Write photos to a dataset, run a mixed pipeline on it, and time that beside DataLoader."""
    from ffcv_bridge.demo import DemoError, run_demo

    try:
        run_demo(folder, picture, seconds)
    except DemoError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
