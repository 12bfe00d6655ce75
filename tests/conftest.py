import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import RECIPES, make_folder_dataset

import shardforge

# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW = (
    *("test_gpu_", "test_operations", "test_interrupted_builds", "test_bucket", "test_ray", "test_large_builds"),
    *("test_examples", "test_huggingface", "test_lightning", "test_ranks", "test_resuming", "test_processes"),
    *("test_streaming", "test_stress", "test_kernel_cache", "test_package", "test_project", "test_fuzz"),
    *("test_init", "test_matching_loader", "test_classifier_and_caption_recipes", "test_recorded_outputs"),
    *("test_training_recipes", "test_services", "test_remote", "test_sampling"),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name.startswith(SLOW) or "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SHARDFORGE_TEST_DATA"):
        pytest.skip("SHARDFORGE_TEST_DATA does not name a folder of real datasets")
    return Path(os.environ["SHARDFORGE_TEST_DATA"]).resolve()


def _built(recipe, factory, **options):
    output = factory.mktemp(recipe)
    shardforge.build(RECIPES / f"{recipe}.yaml", output=output, **options)
    return output


@pytest.fixture(scope="session")
def coco_shards(tmp_path_factory):
    """The bundled COCO sample, built. Tests must not change it."""
    return _built("coco", tmp_path_factory)


@pytest.fixture(scope="session")
def imagenet_shards(tmp_path_factory):
    """The bundled ImageNet sample, built, with `train` in several shards. Tests must not change it."""
    return _built("imagenet", tmp_path_factory, overrides={"splits.train.store.max_shard_bytes": 50_000})


@pytest.fixture
def small_split(tmp_path):
    """A split of 12 noisy 40×30 JPEGs in 3 or more shards, which the test may damage."""
    return make_folder_dataset(tmp_path, count=12, store={"max_shard_bytes": 16_000})
