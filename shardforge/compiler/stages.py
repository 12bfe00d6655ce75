"""Taking several samples through their work side by side, so that one call can serve them all.

Threads then seldom wait for the GIL, and Python, which is twice as slow just after a kernel has run, stays warm.
"""

from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")
Bulk = Callable[[list[Any]], list[Any]]
# Yields a function of a list and its own value for that list. It is sent its result, or has its exception thrown in.
Stages = Generator[tuple[Bulk, Any], Any, T]


def run_together(samples: list[Stages[T]]) -> list[T]:
    """Return what each generator returns. Those that yield the same function share one call of it."""
    returned: dict[int, T] = {}
    results: dict[int, Any] = dict.fromkeys(range(len(samples)))
    while results:
        asked: defaultdict[Bulk, dict[int, Any]] = defaultdict(dict)
        for number, result in results.items():
            resume: Any = samples[number].throw if isinstance(result, Exception) else samples[number].send
            try:
                function, value = resume(result)
            except StopIteration as end:
                returned[number] = end.value
            else:
                asked[function][number] = value
        results = {}
        for function, values in asked.items():
            results.update(zip(values, _results_or_errors(function, list(values.values()))))
    return [returned[number] for number in range(len(samples))]


def _results_or_errors(function: Bulk, values: list[Any]) -> list[Any]:
    try:
        return function(values)
    except Exception as error:
        if len(values) == 1:
            return [error]
    return [_results_or_errors(function, [value])[0] for value in values]
