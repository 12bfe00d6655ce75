"""The wording that reports share."""

from tqdm import tqdm

_MAX_LISTED = 12


def some(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending * (count != 1)}"


def size_text(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


def printable(text: str) -> str:
    """Return a name from a dataset with escapes for line breaks, terminal codes and bytes that are not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def lines_text(lines: list[str]) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def few(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_LISTED
    return [*lines[:_MAX_LISTED], f"And {more:,} more like that."] if more > 1 else lines


def bar(share: float, width: int = 24) -> str:
    return "#" * round(share * width)
