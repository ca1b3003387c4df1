"""Repeat the two papers' experiments, and write the tables and plots into docs/papers.md.

FOLDER holds dna.csv.gz and usps.csv.gz, each with its class in the column `label`.
"""

from pathlib import Path

import click

import sdstream
from benchmarks.pages import rewrite
from benchmarks.papers import choices, devroye, kleinberg, speed

SECTIONS = {
    "picture": kleinberg.three_classes,
    "gaussians": kleinberg.two_gaussians,
    "dna": kleinberg.dna,
    "digits": kleinberg.digits,
    "gap": kleinberg.gap,
    "bayes": devroye.convergence,
    "speed": speed.report,
}
ON_REQUEST = {"choices": choices.report}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice([*SECTIONS, *ON_REQUEST]))
def main(folder: Path, only: tuple[str, ...]) -> None:
    sdstream.warm_up()
    for name in only or SECTIONS:
        rewrite("papers.md", name, (SECTIONS | ON_REQUEST)[name](folder))


if __name__ == "__main__":
    main()
