"""This process's place among those that train together."""

import os
from dataclasses import dataclass

import torch

from shardforge.cores import usable_cores
from shardforge.errors import LoaderError

# Threads beyond this only queue for the GIL.
_MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class World:
    rank: int
    size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise LoaderError(f"Rank {self.rank} does not exist in a world of size {self.size}. Ranks count from 0.")

    @classmethod
    def resolve(cls, rank: int | None, size: int | None) -> "World":
        """Fill in what is not given, from `torch.distributed` or else the launcher's variables."""
        if size == 1:
            return cls(rank or 0, 1)
        if _has_process_group():
            found_rank, found_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            return cls(found_rank if rank is None else rank, size or found_size)
        size = size or world_size_now()
        rank = _from_environment("RANK") if rank is None else rank
        if rank is None and size > 1:
            raise LoaderError(
                f"There are {size} processes, but this one's rank is unknown, so all would read the same samples. "
                "Start torch.distributed before using the loader, or pass rank= and world_size=."
            )
        return cls(rank or 0, size)


def world_size_now() -> int:
    return torch.distributed.get_world_size() if _has_process_group() else _from_environment("WORLD_SIZE") or 1


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def default_workers() -> int:
    """Return this process's share of its machine's cores."""
    return min(max(usable_cores() // (_from_environment("LOCAL_WORLD_SIZE") or 1), 1), _MAX_DEFAULT_WORKERS)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Give a bare "cuda" its index: the current device if one was chosen, or else the local rank's."""
    resolved = torch.device("cpu" if device is None else device)
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        raise LoaderError(f"device={device!r} was asked for, but torch finds no CUDA device. Leave it out for the CPU.")
    if resolved.index is not None:
        return resolved
    local_rank = _from_environment("LOCAL_RANK") or 0
    return torch.device("cuda", torch.cuda.current_device() or local_rank % torch.cuda.device_count())


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name)
    return int(value) if value else None
