"""Dataset formats, one to a file. Every file here is imported, so that it registers its type."""

import importlib
import pkgutil

from shardforge.sources.base import BadEntry, Catalog, Entry, Source

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["BadEntry", "Catalog", "Entry", "Source"]
