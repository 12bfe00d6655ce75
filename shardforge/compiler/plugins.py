"""Importing the modules in which users register their own types."""

import importlib
import os
import sys
from pathlib import Path

from shardforge.errors import RecipeError


def import_plugin(name: str) -> None:
    """Import a module by name, from the current folder or the environment, or by the path of its file."""
    is_file = name.endswith(".py")
    folder, module = (os.path.dirname(name), Path(name).stem) if is_file else ("", name)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        importlib.import_module(module)
    except Exception as error:
        raise RecipeError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
