"""Which kind of item a dataset's task calls for."""

from shardforge.errors import LoaderError
from shardforge.runtime.items import Items, SampleMaker, Samples
from shardforge.runtime.pairs.items import Pairs
from shardforge.shards.loader_defaults import LoaderDefaults


def items_for(maker: SampleMaker, options: LoaderDefaults) -> Items:
    if maker.reader.description.task == "matching":
        return Pairs(maker, options.pairs or {}, options.shuffle)
    if options.pairs is not None:
        raise LoaderError(f"`pairs` is for graph matching, but this dataset is for {maker.reader.description.task}.")
    return Samples(maker)
