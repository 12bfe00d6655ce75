"""`shardforge verify`."""

from typing import Any

import click

from shardforge.cli.options import json_option, show, storage_option

_DAMAGED = 3


@click.command()
@click.argument("url")
@click.option("--deep", is_flag=True, help="Also unpickle and decode every sample.")
@storage_option
@json_option
def verify(url: str, as_json: bool, **options: Any) -> None:
    """Check every hash of built shards, and name what is damaged.

    URL is a split or a recipe's whole output. The exit code is 3 for damage, and 1 if the check could not be made.
    """
    from shardforge.tools.verify import verify as run

    verdict = run(url, **options)
    show(verdict, as_json)
    if verdict.damage:
        raise SystemExit(_DAMAGED)
