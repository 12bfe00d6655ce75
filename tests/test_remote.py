import pytest
from servers import loopback_only, s3, s3_server  # noqa: F401

from shardforge.errors import MissingFileError
from shardforge.storage.remote import Remote, StorageError

pytestmark = pytest.mark.usefixtures("loopback_only")


def get(url, **options):
    return Remote(options).call(url, lambda store, path: bytes(store.get(path).bytes()))


def test_objects_are_written_copied_listed_and_deleted(s3):  # noqa: F811
    remote, first, second = Remote(for_writing=True), f"{s3.url}/a b/50%?.tar", f"{s3.url}/a b/é.tar"
    remote.call(first, lambda store, path: store.put(path, b"data"))
    remote.call(first, lambda store, path: store.copy(path, remote.path(second)))
    listed = remote.call(f"{s3.url}/a b/", lambda store, path: store.list(path).collect())
    assert [each["path"] for each in listed] == s3.keys() == ["a b/50%?.tar", "a b/é.tar"]
    remote.call(first, lambda store, path: store.delete(path))
    assert s3.keys() == ["a b/é.tar"] and get(second) == b"data"
    with pytest.raises(MissingFileError, match="does not exist"):
        get(first)


@pytest.mark.parametrize("url", ["s3://b/x", "gs://b/x", "http://127.0.0.1:9/x", "hf://datasets/a/b/x"])
def test_a_wrong_address_is_not_tried_for_long(url):
    with pytest.raises(StorageError, match=r"(?s)no connection could be made.*tried 2 times"):
        get(url, **{"endpoint": "http://127.0.0.1:9"} if url[0] == "g" else {})
