"""`shardforge build`."""

from typing import Any

import click

from shardforge.cli.options import import_option, root_option, set_option, storage_option
from shardforge.compiler.bad_samples import MAX_BAD_SHARE

_INTERRUPTED = 130


@click.command()
@click.argument("recipe")
@root_option
@click.option("--output", metavar="URL", help="The folder or bucket that the splits go to, in place of the recipe's.")
@click.option("--split", "splits", metavar="NAME", multiple=True, help="Build only this split. May be repeated.")
@click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Threads, or Ray tasks at a time.  [default: all cores]"
)
@set_option
@import_option
@click.option("--skip-bad", is_flag=True, help="Build without bad samples, and list them in skipped.jsonl.")
@click.option(
    "--max-bad-share",
    type=click.FloatRange(0, 1),
    default=MAX_BAD_SHARE,
    show_default=True,
    metavar="SHARE",
    help="With --skip-bad, fail if more of a split than this is bad.",
)
@click.option("--fresh", is_flag=True, help="Compile every sample again, and pack the shards as a first build would.")
@click.option(
    "--executor",
    type=click.Choice(["threads", "ray"]),
    default="threads",
    show_default=True,
    help="Compile on this machine, or on a running Ray cluster.",
)
@storage_option
def build(recipe: str, splits: tuple[str, ...], **options: Any) -> None:
    """Compile the dataset that RECIPE describes into shards. Only what has changed is compiled again."""
    try:
        from shardforge.compiler.build import build as run

        summaries = run(recipe, split=splits or None, **options)
    except KeyboardInterrupt:
        command = "the same command without --fresh" if options["fresh"] else "the same command"
        click.echo(f"\nInterrupted. Nothing is lost: run {command} to go on from the finished shards.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    for summary in summaries.values():
        click.echo(summary)
