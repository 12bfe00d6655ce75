"""The manual's examples run, its links lead somewhere, and imports point one way."""

import ast
import re

import pytest
from support import RECIPES, REPOSITORY

import shardforge

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
LAYERS = [
    {"cli"},
    {"tools", "integrations"},
    {"compiler", "runtime"},
    {"sources", "transforms", "collate"},
    {"shards"},
    {"imaging", "storage"},
    {"structures"},
    {"registry", "options", "cores"},
    {"errors"},
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder that looks like the repository once the bundled samples are built."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "recipes").symlink_to(RECIPES)
    for name in ("coco", "imagenet", "willow"):
        shardforge.build(RECIPES / f"{name}.yaml", output=folder / "shards" / name)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    monkeypatch.setattr(
        shardforge.registry.REGISTRY,
        "_groups",
        {name: dict(types) for name, types in shardforge.registry.REGISTRY._groups.items()},
    )
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_imports_point_only_downwards():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    upward = []
    for path in (REPOSITORY / "shardforge").rglob("*.py"):
        own = path.relative_to(REPOSITORY / "shardforge").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if not own.startswith("__") else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardforge."):
                other = node.module.split(".")[1]
                if other != own and depth[other] <= depth[own]:
                    upward.append(f"{path.name} imports {node.module}")
    assert not upward
