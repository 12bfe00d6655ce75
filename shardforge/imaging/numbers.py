"""Arithmetic on one image's numbers, or on arrays that hold one for each image of a batch.

Geometry that is written with these serves both. Plain numbers stay plain, since NumPy is slow on single values.
"""

import math
from typing import Any

import numpy as np


def pick(condition: Any, if_so: Any, if_not: Any) -> Any:
    return (if_so if condition else if_not) if type(condition) is not np.ndarray else np.where(condition, if_so, if_not)


def larger(first: Any, second: Any) -> Any:
    is_first = first > second
    return (first if is_first else second) if type(is_first) is not np.ndarray else np.maximum(first, second)


def smaller(first: Any, second: Any) -> Any:
    is_first = first < second
    return (first if is_first else second) if type(is_first) is not np.ndarray else np.minimum(first, second)


def every(condition: Any) -> bool:
    return condition if type(condition) is not np.ndarray else bool(condition.all())


def some(condition: Any) -> bool:
    return condition if type(condition) is not np.ndarray else bool(condition.any())


def rounded(value: Any) -> Any:
    """The nearest integer, or the even one of two."""
    return round(value) if type(value) is not np.ndarray else np.rint(value).astype(np.int64)


def rounded_down(value: Any) -> Any:
    return math.floor(value) if type(value) is not np.ndarray else np.floor(value).astype(np.int64)


def square_root(value: Any) -> Any:
    return math.sqrt(value) if type(value) is not np.ndarray else np.sqrt(value)


def table(columns: tuple[Any, ...], dtype: Any) -> np.ndarray:
    """Return a row for each image. There are several if the first column is an array."""
    if type(columns[0]) is not np.ndarray:
        return np.array((columns,), dtype)
    rows = np.empty((len(columns[0]), len(columns)), dtype)
    for number, column in enumerate(columns):
        rows[:, number] = column
    return rows
