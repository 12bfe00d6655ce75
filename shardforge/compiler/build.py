"""`shardforge.build`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any

from tqdm import tqdm

from shardforge.compiler.classes import number_classes
from shardforge.compiler.executor import ThreadExecutor
from shardforge.compiler.output import Output
from shardforge.compiler.recipe import Overrides, PathLike, Recipe, Split
from shardforge.compiler.sample_job import Outcome, SampleJob
from shardforge.compiler.summary import Summary
from shardforge.cores import usable_cores
from shardforge.errors import BuildError, MissingFileError, SourceError
from shardforge.shards.description import Description
from shardforge.shards.manifest import Manifest, ShardEntry
from shardforge.shards.writer import PackedSample, ShardWriter, member_name
from shardforge.sources import Catalog, Entry


def build(
    recipe: PathLike | Mapping[str, Any],
    *,
    root: PathLike | None = None,
    output: PathLike | None = None,
    split: str | Iterable[str] | None = None,
    workers: int | None = None,
    overrides: Overrides = (),
    progress: bool | None = None,
) -> dict[str, Summary]:
    """Compile a recipe (a YAML file or a dict) into shards, and return a summary for each split that was built.

    `root` and `output` replace the recipe's. `overrides` maps dotted keys to values, or lists `dotted.key=value`.
    The progress bar shows on a terminal unless `progress` says otherwise.
    """
    plan = Recipe.load(recipe, root, output, overrides)
    chosen = plan.select(split)
    catalogs, absent = _scan(plan, chosen)
    sort = all(plan.splits[name].source.sorts_classes for name in catalogs)
    classes, labels = number_classes({name: catalog.classes for name, catalog in catalogs.items()}, sort=sort)
    executor = ThreadExecutor(workers or usable_cores())

    summaries = {}
    for each in chosen:
        started, catalog = time.perf_counter(), catalogs.pop(each.name)
        entries = _in_shard_order(each, catalog)
        description = _describe(each, catalog, classes, labels[each.name])
        job = SampleJob(each.offline, each.section.store, labels[each.name])
        counts = catalog.counts + absent
        hidden = None if progress is None else not progress
        with (
            Output(plan.output / each.name) as folder,
            closing(executor.map(job, entries)) as outcomes,
            tqdm(outcomes, each.name, len(entries), leave=False, unit=" images", disable=hidden) as shown,
        ):
            shards = _write_shards(_kept(shown, counts), folder, description, each.section.store.max_shard_bytes)
            if not shards:
                raise BuildError(f"The offline transforms of the split {each.name!r} dropped every sample.")
            manifest = Manifest(
                samples=sum(shard.samples for shard in shards),
                description=description,
                recipe=each.record(),
                counts=dict(sorted((+counts).items())),
                shards=shards,
            )
            folder.publish(manifest)
        summaries[each.name] = Summary(
            split=each.name,
            url=str(plan.output / each.name),
            samples=manifest.samples,
            shards=len(shards),
            bytes=sum(shard.bytes for shard in shards),
            counts=manifest.counts,
            seconds=time.perf_counter() - started,
        )
    return summaries


def _scan(plan: Recipe, chosen: list[Split]) -> tuple[dict[str, Catalog], Counter[str]]:
    """Scan the splits that are not built as well, where they exist, since their classes count in the numbering."""
    catalogs, absent = {}, Counter[str]()
    for name, split in plan.splits.items():
        try:
            catalogs[name] = split.source.scan(plan.root)
        except MissingFileError:
            if any(split is each for each in chosen):
                raise
            absent[f"split not found, so classes are numbered without it: {name}"] += 1
    return catalogs, absent


def _in_shard_order(split: Split, catalog: Catalog) -> list[Entry]:
    entries = sorted(catalog.entries, key=lambda entry: member_name(entry.key))
    if not entries:
        reasons = "".join(f" {count:,} {reason}." for reason, count in catalog.counts.items())
        raise SourceError(f"The split {split.name!r} has no samples: {split.source} found none.{reasons}")
    for first, second in pairwise(entries):
        if first.key == second.key:
            raise SourceError(f"The split {split.name!r} lists {first.key} twice. Merge the two entries.")
    return entries


def _describe(split: Split, catalog: Catalog, classes: list[str], labels: list[int]) -> Description:
    facts = dict(catalog.facts)
    for name, values in catalog.class_facts.items():
        by_label = dict(zip(labels, values))
        facts[name] = [by_label.get(label) for label in range(len(classes))]
    loader = split.section.loader.model_dump(exclude_unset=True)
    return Description(
        task=split.source.task, classes=classes, facts=facts, runtime=split.section.runtime, loader=loader
    )


def _kept(outcomes: Iterable[Outcome], counts: Counter[str]) -> Iterator[PackedSample]:
    for outcome in outcomes:
        counts.update(outcome.counts)
        if outcome.sample:
            yield outcome.sample


def _write_shards(
    samples: Iterator[PackedSample], folder: Output, description: Description, max_shard_bytes: int
) -> list[ShardEntry]:
    shards: list[ShardEntry] = []
    sample = next(samples, None)
    while sample:
        name = f"shard-{len(shards):06d}.tar"
        with folder.create(name) as file:
            writer = ShardWriter(name, file, description)
            while sample and (not writer.size or writer.size + len(sample.members) <= max_shard_bytes):
                writer.add(sample)
                sample = next(samples, None)
            shards.append(writer.finish())
    return shards
