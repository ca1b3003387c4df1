"""Measure the library beside its peers on a folder of streams, and rewrite docs/benchmarks.md.

A stream is a CSV file, compressed or not, with its class in the column `label`.
"""

from pathlib import Path

import click

import sdstream
from benchmarks import serving
from benchmarks.library import accuracy, behaviour, speed, wide
from benchmarks.pages import rewrite

SECTIONS = {
    "accuracy": accuracy.report,
    "speed": speed.report,
    "serving": serving.report,
    "long": behaviour.long_streams,
    "rare": behaviour.rare_class,
    "enrichment": behaviour.enrichment,
    "merge": behaviour.merging,
    "wide": wide.report,
    "start": wide.first_use,
}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(SECTIONS)))
def main(folder: Path, only: tuple[str, ...]) -> None:
    sdstream.warm_up()
    for name in only or SECTIONS:
        try:
            rewrite("benchmarks.md", name, SECTIONS[name](folder))
        except FileNotFoundError as error:
            click.echo(f"{name} is left as it was: {error}", err=True)


if __name__ == "__main__":
    main()
