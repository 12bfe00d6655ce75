"""Steps that work on a whole batch, on its device, after normalising."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardforge.errors import TransformError
from shardforge.transforms.base import Run
from shardforge.transforms.compose import Compose, Steps
from shardforge.transforms.rng import Rng


class BatchStage:
    """Runs `batch_transforms`: callables that take a batch, and optionally a generator keyed by the step."""

    def __init__(self, steps: Steps | Iterable[Any], classes: Sequence[str]) -> None:
        self.steps = Compose.of(steps, "batch_transforms")

    def __call__(self, batch: Any, rng: Rng) -> Any:
        if (batch := self.steps.apply(batch, Run(rng))) is None:
            raise TransformError("A batch transform returned None. It must return the batch.")
        return batch
