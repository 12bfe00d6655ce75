"""Dataset formats, one to a file. Every file here is imported, so that it registers its type."""

import importlib
import pkgutil

from shardforge.sources.base import BadEntry, Catalog, Entry, Source

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["BadEntry", "Catalog", "Entry", "Source"]
