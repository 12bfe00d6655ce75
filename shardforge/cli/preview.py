"""`shardforge preview`."""

from typing import Any

import click

from shardforge.cli.options import import_option, root_option, set_option, storage_option


@click.command(context_settings={"show_default": True})
@click.argument("target", metavar="URL|RECIPE")
@click.option("-o", "--output", default="preview.png", metavar="FILE", help="The picture to write: PNG, JPEG or WebP.")
@click.option("--split", metavar="NAME", help="Of a recipe or its whole output.  [default: train, or else the first]")
@click.option("--count", type=click.IntRange(1, 256), default=12, metavar="N", help="Samples, or pairs, to show.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Picks the samples and their draws.")
@click.option("--width", type=click.IntRange(400, 4000), default=1200, metavar="PIXELS", help="The picture's width.")
@root_option
@set_option
@import_option
@storage_option
def preview(target: str, **options: Any) -> None:
    """Draw augmented samples and their labels on one picture.

    Of a RECIPE, a file that ends in .yaml or .yml, only a few samples are compiled, and nothing is kept.
    """
    from shardforge.tools.preview import preview as run

    click.echo(run(target, **options))
