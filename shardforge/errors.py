"""The exceptions that shardforge raises, and helpers that make their messages useful."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

Place = tuple[str | int, ...]


class ShardforgeError(Exception):
    """A fault in the user's input or surroundings. Its message says where, what and what to do."""


class RecipeError(ShardforgeError, ValueError):
    """A recipe cannot be used as written."""


class SourceError(ShardforgeError, ValueError):
    """A dataset's files are malformed or contradict each other."""


class MissingFileError(ShardforgeError, FileNotFoundError):
    """A file or folder that is needed does not exist."""


class ImageError(ShardforgeError, ValueError):
    """Bytes are not a whole, decodable image."""


class BuildError(ShardforgeError):
    """A build cannot go on."""


class ShardError(ShardforgeError):
    """A shard or manifest is cut, altered, or not ours."""


class TransformError(ShardforgeError, ValueError):
    """A transform or collate cannot handle the sample that it was given."""


class LoaderError(ShardforgeError, ValueError):
    """A loader was asked for something that it cannot do correctly."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """Return a sentence with the valid name nearest to `name`, or all of them when none is near."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if nearest := get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none to choose from."


@contextmanager
def at(*place: str | int) -> Iterator[None]:
    """Record, on an exception passing through, the keys that lead to the faulty part of a nested description."""
    try:
        yield
    except Exception as error:
        error.__dict__["shardforge_place"] = place + place_of(error)
        raise


def place_of(error: BaseException) -> Place:
    """Return the keys that `at` recorded, outermost first."""
    return getattr(error, "shardforge_place", ())


def message_of(error: BaseException) -> str:
    """Return an exception's text, without the quotes that KeyError adds."""
    return str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
