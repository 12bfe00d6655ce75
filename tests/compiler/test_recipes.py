import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from support import RECIPES, SAMPLE_DATA, write_class_folders

import shardforge
from shardforge.cli import main
from shardforge.compiler.recipe import Recipe
from shardforge.compiler.recipe_text import RecipeText

RECIPE = """\
root: images
output: out
splits:
  train:
    source: {type: ImageFolder}
    offline:
      - {type: LimitSize, max_size: 30}
    store: {format: lossless}
    runtime:
      - type: RandomSelect
        transforms1: []
        transforms2:
          - {type: RandomHorizontalFlip, p: 0.5}
      - {type: Normalize}
    loader: {shuffle: true, collate: {type: Classification}}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    write_class_folders(tmp_path / "project/images", 3)
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        (tmp_path / "project/recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return CliRunner().invoke(main, ["build", "project/recipe.yaml", *arguments], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("output:", "ouput:", ["recipe.yaml:2:", "Did you mean 'output'?"]),
        ("source:", "sorce:", [":5: splits.train.sorce", "Did you mean 'source'?"]),
        ("ImageFolder", "imagefolder", [":5: splits.train.source.type", "Did you mean 'ImageFolder'?"]),
        ("max_size", "maxsize", [":7: splits.train.offline.0.maxsize", "Did you mean 'max_size'?"]),
        (", max_size: 30", "", [":7:", "needs the option 'max_size'"]),
        ("max_size: 30", "max_size: big", [":7:", "'big'", "integer"]),
        ("lossless", "lossles", [":8: splits.train.store.format", "'lossless'"]),
        ("format: lossless", "quality: 80", [":8:", "format: jpeg"]),
        (
            "HorizontalFlip",
            "HorizontlFlip",
            [":13: splits.train.runtime.0.transforms2.0.type", "'RandomHorizontalFlip'?"],
        ),
        ("p: 0.5", "p: 50", [":13:", "p is 50"]),
        ("shuffle: true", "pairs: {k: 2}", [":15: splits.train.loader.pairs", "for graph matching"]),
        ("shuffle: true", "drop_last: true, pad_last: true", [":15:", "contradicts drop_last"]),
        ("shuffle", "shufle", [":15:", "Did you mean 'shuffle'?"]),
        ("Classification", "Clasification", [":15: splits.train.loader.collate.type", "'Classification'?"]),
        ("LimitSize, max_size: 30", "RandomHorizontalFlip", [":7:", "random", "`runtime`"]),
        ("LimitSize, max_size: 30", "Normalize", [":7:", "`runtime`"]),
        ("type: Classification", "type: Torchvision", [":15:", "takes no Normalize"]),
        ("collate: {type: Classification}", "collate: HFDetr, batch_transforms: [{type: MixUp}]", [":15:", "MixUp"]),
        ("{type: Normalize}", "Normalize", [":14:", "{type: Name}"]),
        ("    store:", "    offline: []\n    store:", [":8:", "'offline' appears twice"]),
        ("    store:", "\tstore:", [":8:", "tabs"]),
        ("  train:", "  ../train:", [":4:", "folder"]),
        ("root: images", "root: image", ["image does not exist", "Did you mean 'images'?"]),
        (RECIPE, "", ["not a recipe"]),
    ],
)
def test_a_mistake_gets_its_place_and_a_remedy(run, tmp_path, old, new, expected):
    result = run(RECIPE.replace(old, new))
    assert result.exit_code == 1 and not (tmp_path / "project/out").exists()
    for text in expected:
        assert text in result.output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(run, encoding):
    assert "3 samples in 1 shard" in run(("# café\n" + RECIPE).replace("\n", "\r\n").encode(encoding)).output


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u3000"])
def test_other_kinds_of_space_read_as_spaces_except_inside_a_text(tmp_path, space):
    pasted = (RECIPE + "name: a b  # remark\nquoted: 'a: b' \n").replace(" ", space)
    (tmp_path / "r.yaml").write_text(pasted, "utf-8")
    expected = yaml.safe_load(RECIPE) | {"name": f"a{space}b", "quoted": f"a:{space}b"}
    assert RecipeText(tmp_path / "r.yaml").content == expected


def test_leading_zeros_dates_and_times_keep_their_meaning(tmp_path):
    source = "{type: Yolo, images: 2024-05-01, classes: [007, 010, 1:30, 0]}"
    (tmp_path / "r.yaml").write_text(RECIPE.replace("{type: ImageFolder}", source).replace(": 30", ": 0640"))
    split = Recipe.load(tmp_path / "r.yaml", overrides=["splits.train.loader.seed=010"]).splits["train"]
    assert (split.source.images.name, split.source.classes) == ("2024-05-01", ["007", "010", "1:30", "0"])
    assert (split.offline.transforms[0].max_size, split.section.loader.seed) == (640, 10)


def test_paths_start_at_the_recipe_but_on_the_command_line_at_the_current_folder(run, tmp_path):
    write_class_folders(tmp_path / "other", 5)
    run(RECIPE)
    run(RECIPE, "--root", "other", "--output", "a")
    run(RECIPE, "--set", "output=b", "--set", "splits.train.offline.0.max_size=20")
    assert len(shardforge.Dataset("project/out/train")) == 3 and len(shardforge.Dataset("a/train")) == 5
    assert shardforge.Dataset("b/train")[0].image.shape == (15, 20, 3)


def test_mistakes_on_the_command_line(run):
    assert "Did you mean 'train'?" in run(RECIPE, "--split", "trian").output
    assert "--set: splits.train.stor: unknown key" in run(RECIPE, "--set", "splits.train.stor.format=jpeg").output
    assert "no entry '4'" in run(RECIPE, "--set", "splits.train.offline.4.max_size=1").output
    assert "Cannot import absent" in run(RECIPE, "--import", "absent").output


@pytest.mark.slow
def test_a_users_own_type_is_imported_and_a_manifest_cannot_bring_it(run, tmp_path):
    (tmp_path / "my_steps.py").write_text("import shardforge\nshardforge.register(lambda: (lambda s: s), name='Mine')")
    assert run(RECIPE.replace("{type: Normalize}", "{type: Mine}"), "--import", "my_steps").exit_code == 0
    script = "import shardforge; shardforge.loader('project/out/train')"
    assert (
        "Unknown type 'Mine'" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_one_split_builds_where_the_other_is_absent(tmp_path):
    (tmp_path / "val").symlink_to(SAMPLE_DATA / "imagenet/val")
    summary = shardforge.build(RECIPES / "imagenet.yaml", root=tmp_path, output=tmp_path / "out", split="val")["val"]
    assert summary.samples == 12 and "without it: train" in str(summary)


def test_the_command_line_starts_without_torch():
    subprocess.run([sys.executable, "-c", "import shardforge.cli, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("name", "value", "message"), [("mode", "al", r"willow.yaml:\d+.*'all'"), ("cls", "Dock", "'Duck'")]
)
def test_bad_pairs_stop_the_build(tmp_path, name, value, message):
    with pytest.raises(shardforge.ShardforgeError, match=message):
        shardforge.build(
            RECIPES / "willow.yaml", output=tmp_path, overrides={f"splits.test.loader.pairs.{name}": value}
        )
    assert not list(tmp_path.glob("*/*"))
