import io
import tarfile

import pytest
import webdataset

from shardforge.errors import ShardError
from shardforge.shards.foreign import forwards, walk, walk_file


def tar_of(files, format=tarfile.PAX_FORMAT):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data or b""), 1.5 if format == tarfile.PAX_FORMAT else 1
            header.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            tar.addfile(header, io.BytesIO(data or b""))
    return stream.getvalue()


def walked(data):
    samples = walk("some.tar", forwards(io.BytesIO(data)), lambda extension: True)
    return [(key, {extension: member.data for extension, member in members.items()}) for key, members in samples]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_samples_are_those_that_webdataset_finds(tmp_path, format):
    long = "f" * 90 + "/é" + "x" * (60 if format == tarfile.USTAR_FORMAT else 200)
    files = {"v1.0": None, "v1.0/a.JPG": b"1" * 512, "v1.0/a.seg.png": b"", "README": b"?"}
    files |= {f"{long}.jpg": b"2" * 513, f"{long}.cls": b"3", "__meta__/x.json": b"{}", "b.txt": b"4"}
    (path := tmp_path / "some.tar").write_bytes(data := tar_of(files, format))
    expected = [
        (sample["__key__"], {name: value for name, value in sample.items() if not name.startswith("__")})
        for sample in webdataset.WebDataset(str(path), shardshuffle=False)
    ]
    assert walked(data) == expected and len(expected) == 3
    in_place = [(key, {e: data[m.offset :][: m.size] for e, m in members.items()}) for key, members in walk_file(path)]
    assert in_place == expected


def test_what_a_mac_adds_splits_no_sample():
    files = {"./._a.cls": b"?", "./a.cls": b"1", "./._a.jpg": b"?", "./a.jpg": b"2", "./.DS_Store": b"?"}
    assert walked(tar_of(files)) == [("a", {"cls": b"1", "jpg": b"2"})]


def test_a_tar_cut_anywhere_is_noticed_before_part_of_a_sample_is_given():
    data = tar_of({f"{key}.{extension}": b"x" * 600 for key in "ab" for extension in ("cls", "jpg")})
    for length in range(0, len(data.rstrip(b"\0")) + 512, 128):
        given = []
        with pytest.raises(ShardError, match="cut short"):
            given.extend(walk("some.tar", forwards(io.BytesIO(data[:length]))))
        assert all(len(sample.members) == 2 for sample in given)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data + data, "after its end mark"),
        (lambda data: b"\x1f\x8b" + data, "compressed"),
        (lambda data: b"<html>" * 200, "not a tar"),
        (lambda data: data[:1024] + data[:1024] + data[1024:], "twice"),
        (lambda data: data[:1024] + b"?" * 512, "byte 1,024"),
    ],
)
def test_other_damage_is_named(damage, message):
    with pytest.raises(ShardError, match=message):
        walked(damage(tar_of({"a.cls": b"1"}, tarfile.USTAR_FORMAT)))
