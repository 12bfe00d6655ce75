import gc
import weakref

from support import make_folder_dataset

from shardforge.collector import collector_limited


class Cycle:
    def __init__(self):
        self.itself = self


def test_new_garbage_is_collected_at_once_and_older_garbage_afterwards():
    older = weakref.ref(kept := Cycle())
    with collector_limited():
        del kept
        newer = weakref.ref(Cycle())
        gc.collect()
        assert newer() is None and older() is not None
    gc.collect()
    assert older() is None


def test_a_build_leaves_frozen_what_the_program_froze(tmp_path):
    frozen = weakref.ref(kept := Cycle())
    gc.freeze()
    try:
        del kept
        make_folder_dataset(tmp_path, 3)
        gc.collect()
        assert frozen() is not None
    finally:
        gc.unfreeze()
