"""Long jobs: forks, open files, idle memory, rebuilds, and each rank's GPU."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import keys_of, make_folder_dataset

import shardforge
from shardforge import transforms as T
from shardforge.errors import LoaderError, ShardError
from shardforge.imaging.buffers import BufferPool
from shardforge.machine_code import kernel
from shardforge.plan.plan import Plan
from shardforge.runtime import world
from shardforge.storage import open_files
from shardforge.storage.open_files import OpenFiles

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def succeeds_in_a_child(function):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("wrap", [iter, lambda loader: shardforge.PrefetchGenerator(iter(loader), 1)])
def test_a_pass_that_crosses_a_fork_raises_there_and_goes_on_here(small_split, wrap):
    loader = shardforge.loader(small_split, 1, num_workers=2)
    next(batches := wrap(loader))

    def go_on():
        with pytest.raises(LoaderError, match="forked"):
            next(batches)
        assert len(keys_of(shardforge.loader(small_split, 4))) == 12

    assert succeeds_in_a_child(go_on) and len(list(batches)) == 11


def test_a_child_inherits_no_lock_from_a_thread_that_compiles_or_plans():
    locks = [kernel._COMPILING, *(each.lock for each in vars(Plan).values() if hasattr(each, "lock"))]
    is_holding, has_forked = threading.Event(), threading.Event()

    def hold():
        for lock in locks:
            lock.acquire()
        is_holding.set()
        time.sleep(0.1)
        locks[0].release()
        has_forked.wait(60)
        for lock in locks[1:]:
            lock.release()

    def take():
        for lock in [kernel._COMPILING, *(each.lock for each in vars(Plan).values() if hasattr(each, "lock"))]:
            assert lock.acquire(timeout=5)

    (thread := threading.Thread(target=hold)).start()
    is_holding.wait()
    try:
        assert succeeds_in_a_child(take)
    finally:
        has_forked.set()
        thread.join()


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "0").write_bytes(b"data")
    for number in range(1, 5000):
        os.link(tmp_path / "0", tmp_path / str(number))
    return [str(tmp_path / str(number)) for number in range(5000)]


def test_5000_shards_are_each_opened_once_and_leave_low_descriptors_free(paths):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < 12_000:
        pytest.skip("the system allows too few open files")

    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        opened, files = [], OpenFiles()
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(arguments[0]))
        for numbers in np.random.default_rng(0).integers(5000, size=(500, 256)).tolist():
            assert len(files.open_first([paths[number] for number in numbers])) == 256
        assert len(opened) <= 5000 < 0.05 * 500 * 256
        assert os.open(paths[0], os.O_RDONLY) < 1024

    assert succeeds_in_a_child(read)


def test_many_readers_share_half_of_a_hard_limit(paths):
    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        readers, held = [OpenFiles() for _ in range(8)], []
        for files in readers:
            for _ in range(2):
                held.append(files.open_first(paths))
                assert len(open_files._descriptors) <= 512 + len(held) and held[-1][0].read(0, 4) == b"data"
        held.clear()
        for path in paths[:2000]:
            for files in readers:
                files.open(path)
        assert all(60 <= len(files) <= 65 for files in readers)

    assert succeeds_in_a_child(read)


def test_a_tight_budget_changes_no_batch(small_split, monkeypatch):
    expected = keys_of(shardforge.loader(small_split, 12, shuffle=True))
    monkeypatch.setattr(open_files, "_ALWAYS_ALLOWED", 0)
    monkeypatch.setattr(open_files, "_budget", lambda: 1)
    assert keys_of(shardforge.loader(small_split, 12, shuffle=True)) == expected


def test_a_pass_holds_few_batches_and_an_idle_loader_no_file_or_large_buffer(small_split):
    loader, batch_bytes = shardforge.loader([small_split] * 4, 4, transforms=[T.Resize((800, 800))]), 4 * 12 * 800**2
    keys_of(shardforge.loader(small_split, 4, transforms=[T.Resize((8, 8))]))
    before = len(open_files._descriptors)
    tracemalloc.start()
    try:
        for batch in loader:  # noqa: B007
            time.sleep(0.02)
        del batch
        idle, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert batch_bytes < peak < 6 * batch_bytes and idle < batch_bytes / 20
    assert len(open_files._descriptors) <= before


def test_a_resting_pool_keeps_only_small_buffers_within_its_limit():
    pool = BufferPool(16)
    tracemalloc.start()
    try:
        arrays = [pool.empty((megabytes << 20,), np.uint8) for megabytes in (20, *[7] * 12, 20)]
        del arrays[:5]
        pool.rest()
        arrays.clear()
        assert tracemalloc.get_traced_memory()[0] >> 20 == 64
        arrays = [pool.empty((7 << 20,), np.uint8) for _ in range(8)]
        assert tracemalloc.get_traced_memory()[0] >> 20 == 64
        arrays.clear()
        pool.close()
        assert tracemalloc.get_traced_memory()[0] >> 20 == 0
    finally:
        tracemalloc.stop()


def test_buffers_are_shared_with_smaller_arrays_but_not_across_types():
    pool, length = BufferPool(4), 5 << 20
    address = pool.empty((length,), np.float32).ctypes.data
    assert pool.empty((length // 3,), np.float32).ctypes.data == address
    assert pool.empty((4 * length,), np.uint8).ctypes.data != address


@pytest.mark.parametrize("count", [4, 30])
def test_a_rebuild_under_a_running_job_is_not_called_damage(small_split, tmp_path, count):
    loader = shardforge.loader(small_split, 4)
    keys_of(loader)
    shutil.rmtree(small_split)
    shutil.copytree(make_folder_dataset(tmp_path / "new", count, (48, 36)), small_split)
    with pytest.raises(ShardError, match="has been rebuilt since"):
        keys_of(loader)


@pytest.mark.parametrize(
    ("current", "in_use", "trainers", "expected"),
    [(0, [], None, 1), (0, [1], None, 1), (0, [0, 1], None, 1), (0, [0], None, 0), (2, [], None, 2), (0, [1], 0, 0)],
)
def test_local_rank_1_finds_its_gpu(monkeypatch, current, in_use, trainers, expected):
    class Trainer:
        strategy = SimpleNamespace(root_device=torch.device("cpu" if trainers is None else f"cuda:{trainers}"))

    for name, value in {"is_available": True, "device_count": 4, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", in_use.__contains__, raising=False)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setitem(world.running_trainers, trainer := Trainer(), None)
    assert world.resolve_device("cuda") == torch.device("cuda", expected) and trainer


def test_only_the_calling_thread_touches_a_device_without_streams(coco_shards, monkeypatch):
    """`meta` stands in for `mps`, whose calls are not safe from several threads."""
    threads, move = set(), torch.Tensor.to

    def noted(tensor, *arguments, **options):
        if (moved := move(tensor, *arguments, **options)).is_meta:
            threads.add(threading.get_ident())
        return moved

    monkeypatch.setattr(torch.Tensor, "to", noted)
    steps = [lambda batch: threads.add(threading.get_ident()) or batch]
    assert (
        len(list(shardforge.loader(coco_shards / "train", 4, device="meta", num_workers=2, batch_transforms=steps))) > 1
    )
    assert threads == {threading.get_ident()}


def test_before_fit_lightnings_children_count_batches_as_their_parent_does(small_split, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "lightning", sys.modules.get("lightning"))
    loader = shardforge.loader(small_split, 2)
    assert len(loader) == 6
    monkeypatch.setenv("RANK", "1")
    assert len(loader) == 3


def test_a_fork_waits_for_a_thread_that_is_inside_llvm():
    from llvmlite import binding

    is_inside = threading.Event()

    def linger():
        with binding.ffi.lib._lock:
            is_inside.set()
            time.sleep(0.3)

    (thread := threading.Thread(target=linger)).start()
    is_inside.wait()
    (child := multiprocessing.get_context("fork").Process(target=binding.get_host_cpu_name)).start()
    child.join(10)
    status = child.exitcode
    child.kill()
    thread.join()
    assert status == 0
