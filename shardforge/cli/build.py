"""`shardforge build`."""

import click


@click.command()
@click.argument("recipe")
@click.option("--root", metavar="DIR", help="The dataset's folder, in place of the recipe's.")
@click.option("--output", metavar="URL", help="Where the splits go, in place of the recipe's output.")
@click.option("--split", "splits", metavar="NAME", multiple=True, help="Build only this split. May be repeated.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Threads to use.  [default: all cores]")
@click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change the recipe: splits.val.store.quality=95."
)
@click.option(
    "--import", "imports", metavar="MODULE", multiple=True, help="Import a module or file that registers types."
)
def build(
    recipe: str,
    root: str | None,
    output: str | None,
    splits: tuple[str, ...],
    workers: int | None,
    overrides: tuple[str, ...],
    imports: tuple[str, ...],
) -> None:
    """Compile the dataset that RECIPE describes into shards."""
    from shardforge.compiler.build import build as run
    from shardforge.compiler.plugins import import_plugin

    for module in imports:
        import_plugin(module)
    summaries = run(recipe, root=root, output=output, split=splits or None, workers=workers, overrides=overrides)
    for summary in summaries.values():
        click.echo(summary)
