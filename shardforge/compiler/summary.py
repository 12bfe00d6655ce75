"""What a build reports about each split."""

from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Summary:
    """`url` is what `shardforge.loader` takes. `counts` says what was dropped or changed, and why."""

    split: str
    url: str
    samples: int
    shards: int
    bytes: int
    counts: dict[str, int]
    seconds: float

    def __str__(self) -> str:
        samples = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        shards = f"{self.shards:,} shard{'s' * (self.shards != 1)}"
        size = tqdm.format_sizeof(self.bytes, "B")
        heading = f"{self.split}: {samples} in {shards}, {size}, {self.seconds:.1f} s -> {self.url}"
        return "\n".join([heading, *(f"{count:>9,}  {reason}" for reason, count in self.counts.items())])
