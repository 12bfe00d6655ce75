"""Listing a dataset's folders, and finding the files that annotations name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from shardforge.errors import MissingFileError, ShardforgeError, SourceError

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
MAX_FOLDER_DEPTH = 100
_CLUTTER = frozenset(("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"))
# Label Studio writes local files as /data/local-files/?d=folder/name.jpg.
_SEPARATORS = re.compile(r"[\\/]|\?d=")


def folded(name: str) -> str:
    """Return the form in which names are equal that Windows or macOS would take for one."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFD", name).casefold()


def path_parts(written: str) -> list[str]:
    """Split a path that any system wrote. What would lead above its start is left out."""
    parts: list[str] = []
    for part in _SEPARATORS.split(written.strip()):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return parts


def stem_of(relative: str) -> str:
    """Return a path without its extension."""
    return os.path.splitext(relative)[0]


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return a folder's children by name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as children:
            kept = [child for child in children if child.name[0] != "." and child.name.lower() not in _CLUTTER]
    except NotADirectoryError:
        raise SourceError(f"{folder} is a file, but a folder is needed.") from None
    return sorted(kept, key=lambda child: child.name)


def descend(path: Path, parts: Iterable[str]) -> Path | None:
    """Follow `parts` down from a folder, in any letter case that leaves no doubt."""
    for part in parts:
        if not os.path.exists(path / part):
            alike = [
                each.name for each in (visible(path) if path.is_dir() else ()) if folded(each.name) == folded(part)
            ]
            if len(alike) != 1:
                return None
            part = alike[0]
        path /= part
    return path


def find_files(
    folder: str | Path, extensions: tuple[str, ...], counts: Counter[str] | None = None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield the relative path of each such file below `folder`, following links but not their loops."""
    if (real := os.path.realpath(folder)) in above:
        return
    if len(above) > MAX_FOLDER_DEPTH:
        raise SourceError(f"{above[0]} has folders nested more than {MAX_FOLDER_DEPTH} deep, which is the limit.")
    for child in visible(folder):
        if os.path.isdir(child) if child.is_symlink() else child.is_dir():
            yield from (f"{child.name}/{each}" for each in find_files(child.path, extensions, counts, (*above, real)))
        elif child.name.lower().endswith(extensions):
            yield child.name
        elif counts is not None:
            counts[f"files passed over: {os.path.splitext(child.name)[1].lower() or 'no'} extension"] += 1


class Stems:
    """Pairs files by their relative paths without the extension. The exact spelling wins over other letter case."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files: dict[str, list[str]] = defaultdict(list)
        for file in files:
            self._files[folded(stem_of(file))].append(file)

    def matching(self, stem: str) -> list[str]:
        files = self._files.get(folded(stem), [])
        return [file for file in files if stem_of(file) == stem] or files


class ImageFinder:
    """Finds the images that a tool on some other machine listed. It never looks outside `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[str, frozenset[str]] = {}

    def find_all(self, names: list[str], listed_in: object) -> list[str | ShardforgeError]:
        """Return for each name the file's path within the folder, or why there is none.

        A name that needs a search does not get a file that another name leads to.
        """
        if self._listing("").issuperset(names):
            return list(names)
        found = {name: exact for name in names if (exact := self._exact(name))}
        searched = {name: self._search(name) for name in names if name not in found}
        claims = Counter([*found.values(), *(files[0] for files in searched.values() if len(files) == 1)])
        return [found.get(name) or self._verdict(name, searched[name], claims, listed_in) for name in names]

    def _verdict(self, name: str, files: list[str], claims: Counter[str], listed_in: object) -> str | ShardforgeError:
        if len(files) > 1:
            return SourceError(
                f"{listed_in}: {name} could be {files[0]} or {files[1]} in {self.folder}. Point `images` at the "
                "folder that is meant, or give the path in full."
            )
        if files and claims[files[0]] == 1:
            return files[0]
        others = files or self._by_ending.get(folded("".join(path_parts(name)[-1:])))
        hint = f"Restore it, or unlist it{f'; {others[0]} seems to be another image' if others else ''}."
        return MissingFileError(f"{listed_in}: the image {name} is not in {self.folder}. {hint}")

    def _exact(self, name: str) -> str | None:
        if name in self._listing(""):
            return name
        *folders, file = path_parts(name) or [""]
        parent = "".join(f"{each}/" for each in folders)
        return parent + file if file in self._listing(parent) else None

    def _listing(self, parent: str) -> frozenset[str]:
        if parent not in self._listings:
            path = f"{self.folder}/{parent}"
            self._listings[parent] = frozenset(os.listdir(path) if os.path.isdir(path) else ())
        return self._listings[parent]

    def _search(self, name: str) -> list[str]:
        """Return the files whose paths end most like `name`."""
        for parts in (path_parts(name), path_parts(unquote(name))):
            wanted = [folded(part) for part in parts]
            for start in range(max(len(parts) - MAX_FOLDER_DEPTH, 0), len(parts)):
                if files := self._by_ending.get("/".join(wanted[start:])):
                    ending = "/" + "/".join(parts[start:])
                    files = [file for file in files[:100] if f"/{file}".endswith(ending)] or files
                    whole = [file for file in files[:100] if file.count("/") == len(parts) - start - 1]
                    if any(each in self._folder_names for each in wanted[max(start - 1, 0) : start]):
                        # The name says which of the folders here it is in, and it is not there.
                        return whole if wanted[start - 1] == folded(self.folder.name) else []
                    # Images further down count only in a folder that has none of its own.
                    return whole or ([] if self._has_own_images else files[:2])
        return []

    @cached_property
    def _files(self) -> list[str]:
        return sorted(find_files(self.folder, IMAGE_EXTENSIONS), key=lambda file: file.count("/"))

    @cached_property
    def _has_own_images(self) -> bool:
        return any("/" not in file for file in self._files[:1])

    @cached_property
    def _folder_names(self) -> set[str]:
        return {
            part for parent in {file.rpartition("/")[0] for file in self._files} for part in folded(parent).split("/")
        }

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        endings = defaultdict(list)
        for file in self._files:
            parts = folded(file).split("/")
            for start in range(len(parts)):
                endings["/".join(parts[start:])].append(file)
        return endings
