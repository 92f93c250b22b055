import errno
import os
import stat
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.engine.cache.disk_tier import DiskTier

SIZE = 100
A, B, C = (sha256(name).digest() for name in (b"a", b"b", b"c"))


def contents(key):
    return (key * 4)[:SIZE]


def tier(folder, *keys, identity="model", max_bytes=10_000):
    opened = DiskTier(folder, max_bytes, identity)
    for key in keys:
        opened.put(key, contents(key))
    return opened


def file_of(folder, key):
    return next(folder.glob(f"*{key.hex()}.kv"))


def test_blocks_outlast_the_process_and_are_private(tmp_path):
    tier(tmp_path / "kv", A)
    assert tier(tmp_path / "kv").get(A) == contents(A)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")]
    assert modes == [0o700, 0o600]


def test_the_format_is_as_documented(tmp_path):
    tier(tmp_path, A)
    [file] = tmp_path.iterdir()
    assert file.name == f"{sha256(b'model').hexdigest()[:32]}-{A.hex()}.kv"
    assert file.read_bytes()[:8] + file.read_bytes()[12:] == b"LSKV\1\0\0\0" + contents(A)


def test_another_identity_sees_nothing_and_clears_only_its_own(tmp_path):
    tier(tmp_path, A)
    other = tier(tmp_path, B, identity="other")
    assert A not in other
    other.clear()
    assert (A in tier(tmp_path), B in tier(tmp_path, identity="other")) == (True, False)


@settings(deadline=None)
@given(st.integers(0, SIZE + 12), st.integers(0, SIZE), st.binary(max_size=20))
def test_a_file_changed_in_any_way_is_a_miss_and_is_removed(tmp_path_factory, at, cut, inserted):
    folder = tmp_path_factory.mktemp("kv")
    tier(folder, A)
    good = file_of(folder, A).read_bytes()
    file_of(folder, A).write_bytes(bad := good[:at] + inserted + good[at + cut :])
    reopened = tier(folder)
    assert reopened.get(A) == (contents(A) if bad == good else None)
    assert (A in reopened) == any(folder.iterdir()) == (bad == good)


def test_a_whole_file_under_another_name_is_a_miss(tmp_path):
    tier(tmp_path, A, B)
    file_of(tmp_path, A).replace(file_of(tmp_path, B))
    assert tier(tmp_path).get(B) is None


def test_half_written_files_are_removed_and_strangers_are_left(tmp_path):
    tier(tmp_path, A)
    file_of(tmp_path, A).rename(file_of(tmp_path, A).with_suffix(".partial"))
    (tmp_path / "notes.kv").write_bytes(bytes(1000))
    assert A not in tier(tmp_path, max_bytes=200)
    assert os.listdir(tmp_path) == ["notes.kv"]


def test_the_least_recently_used_goes_first_whatever_its_identity(tmp_path):
    tier(tmp_path, C, identity="old weights")
    opened = tier(tmp_path, A, B, max_bytes=250)
    opened.get(A)
    opened.put(C, contents(C))
    assert [key in opened for key in (A, B, C)] == [True, False, True]
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_a_miss_and_one_warning(tmp_path, monkeypatch, caplog):
    opened = tier(tmp_path, A)
    with monkeypatch.context() as patch:
        full = lambda *_: os.open("/dev/full", os.O_WRONLY)  # noqa: E731
        patch.setattr("serve.engine.cache.disk_tier._open_private", full)
        for key in B, C:
            opened.put(key, contents(key))
    assert [opened.get(key) for key in (A, B)] == [contents(A), None]
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1


def test_a_file_where_the_folder_should_be_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="kv_cache_dir cannot hold"):
        tier(tmp_path / "file" / "kv")
