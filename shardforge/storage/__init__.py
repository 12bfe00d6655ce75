"""Bytes by URL."""

from shardforge.storage.reading import Storage

__all__ = ["Storage"]
