"""How far a loader has come, and the saved form of that."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from shardforge.errors import LoaderError


@dataclass(frozen=True)
class Progress:
    """`position` counts the items that all ranks together have been given. `lanes` is the epoch's first world size."""

    epoch: int = 0
    position: int = 0
    lanes: int = 0

    def to_state(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return {**asdict(self), **identity}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], identity: Mapping[str, Any], count: int | None) -> "Progress":
        """Refuse a state that was saved with other data or other options, and say what differs.

        The world size may differ, and then the batch size may too, so that their product can stay the same.
        """
        numbers: list[Any] = [state.get(name) for name in asdict(cls())] if isinstance(state, Mapping) else [None]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise LoaderError(f"This is not what a loader's state_dict() returns: {state!r}.")
        sizes = ["world_size", "batch_size"] if state.get("world_size") != identity["world_size"] else []
        differences = [
            f"{name} was {state.get(name)!r} and is now {identity.get(name)!r}"
            for name in {**state, **identity}
            if name not in [*asdict(cls()), *sizes] and state.get(name) != identity.get(name)
        ]
        if differences:
            raise LoaderError(
                f"The state belongs to another loader: {'; '.join(differences)}. Restore these, or start a new epoch "
                "with set_epoch()."
            )
        progress = cls(*numbers)
        if progress.position and not ((count is None or progress.position < count) and progress.lanes):
            raise LoaderError(f"The state's position does not fit a dataset of {count} items: {state!r}.")
        return progress
