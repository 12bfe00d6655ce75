# ruff: noqa: F811
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import loopback_only, web  # noqa: F401
from support import assert_same, make_folder_dataset

import shardforge
from shardforge.errors import ShardError
from shardforge.storage.cache import Cache, CacheKey
from shardforge.storage.failures import StorageError


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def check(web, cache):
    """Load an epoch through the cache, compare it with the local one, and return the shard bytes that it fetched."""

    def run(split, **options):
        before, local = web.sent[".tar"], {name: options[name] for name in options.keys() - {"cache_limit"}}
        cached = shardforge.loader(web.url_of(split), 3, shuffle=True, cache_dir=cache, **options)
        assert_same(list(cached), list(shardforge.loader(split, 3, shuffle=True, **local)))
        return web.sent[".tar"] - before

    return run


def copies(cache):
    return sorted(cache.glob("*.sfcache"))


def taken(cache):
    return sum(path.stat().st_size for path in copies(cache))


def test_a_warm_cache_serves_any_order_rank_and_place(small_split, web, cache, check, tmp_path):
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: check(small_split, rank=rank, world_size=3), range(3)))
    assert web.sent[".tar"] > 0 and check(small_split, seed=5) == 0
    assert check(shutil.copytree(small_split, tmp_path / "moved"), rank=1, world_size=2) == 0
    shardforge.Dataset(web.url_of(small_split), cache_dir=cache).keys()  # An index's columns are fetched on first use.
    before = web.sent[".tar"]
    dataset = shardforge.Dataset(web.url_of(small_split), cache_dir=cache)
    assert_same(dataset[dataset.keys()[5]], shardforge.Dataset(small_split)[5])
    assert web.sent[".tar"] == before


def test_shards_of_one_name_never_collide_and_a_rebuild_is_never_stale(small_split, check, tmp_path):
    other = make_folder_dataset(tmp_path / "other", 9, (32, 32))
    assert check(small_split) and check(other) and not check(small_split)
    shutil.rmtree(small_split)
    shutil.copytree(make_folder_dataset(tmp_path / "again", 7, (24, 24)), small_split)
    assert check(small_split)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:700] + bytes(100) + data[800:],
        lambda data: data[:-1100] + bytes(1100),
    ],
)
def test_a_damaged_copy_is_mended(small_split, cache, check, damage):
    cold = check(small_split)
    path = copies(cache)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert 0 < check(small_split) < cold and check(small_split) == 0


def test_damaged_data_is_not_kept(small_split, web, cache, check):
    path = small_split / "shard-000000.tar"
    whole = path.read_bytes()
    path.write_bytes(whole[:700] + bytes(100) + whole[800:])
    with pytest.raises(ShardError, match="checksum"):
        check(small_split)
    path.write_bytes(whole)
    assert check(small_split)


def test_the_limit_holds_and_what_fits_stays_useful(small_split, cache, check):
    uncached = check(small_split, cache_limit="1kB")
    assert copies(cache) == []
    limit = sum(path.stat().st_size for path in small_split.glob("*.tar")) * 2 // 3
    check(small_split, cache_limit=limit)
    kept = copies(cache)
    for seed in range(3):
        assert 0 < check(small_split, cache_limit=limit, seed=seed) < uncached
        assert copies(cache) == kept and 0 < taken(cache) <= limit


def test_unused_copies_make_room_and_other_files_are_left_alone(small_split, cache, check, tmp_path):
    check(small_split)
    (cache / "notes.txt").write_text("mine")
    for path in cache.iterdir():
        os.utime(path, (1, 1))
    limit, other = taken(cache), make_folder_dataset(tmp_path / "other", 6, (32, 32))
    assert check(other, cache_limit=limit) and not check(other, cache_limit=limit) and taken(cache) <= limit
    check(other, cache_limit=0)
    assert copies(cache) == [] and (cache / "notes.txt").read_text() == "mine"


def test_users_of_one_folder_share_its_limit(cache):
    users = [Cache(cache, 10_000) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: users[n % 8].write(CacheKey(str(n), 1000), 0, b"data"), range(80)))
    assert taken(cache) == 10_000


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_fills_the_cache_harms_nobody(small_split, web, cache, check):
    script = f"""
import os, signal, sys, shardforge
def torn(descriptor, data, offset, pwrite=os.pwrite):
    is_sample = offset == 0 and len(data) > 1000
    pwrite(descriptor, data[: len(data) // 2] if is_sample else data, offset)
    if is_sample:
        os.kill(os.getpid(), signal.SIGKILL)
os.pwrite = torn
list(shardforge.loader({web.url_of(small_split)!r}, 3, cache_dir={str(cache)!r}))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == -9
    assert copies(cache) and check(small_split) and not check(small_split)


def test_a_slow_file_system_can_be_cached_too(small_split, cache):
    expected = list(shardforge.loader(small_split, 4, cache_dir=cache))
    for path in small_split.glob("*.tar"):
        path.unlink()
    warm = shardforge.loader(small_split, 4, cache_dir=cache)
    assert_same(list(warm), expected)
    assert warm.stats()["fetched_bytes"] == 0 < warm.stats()["cached_bytes"]


def test_a_cache_that_goes_away_costs_only_a_warning(small_split, cache, caplog):
    loader = shardforge.loader(small_split, 4, cache_dir=cache)
    shutil.rmtree(cache)
    assert_same(list(loader), list(shardforge.loader(small_split, 4)))
    assert "cannot be written" in caplog.text


def test_bad_options(small_split, cache):
    for options, message in [
        ({"cache_dir": cache, "cache_limit": "lots"}, "200GB"),
        ({"cache_dir": cache, "cache_limit": -1}, "200GB"),
        ({"cache_limit": 5}, "without cache_dir"),
        ({"cache_dir": small_split / "manifest.json"}, "Choose another"),
    ]:
        with pytest.raises(StorageError, match=message):
            shardforge.loader(small_split, **options)
