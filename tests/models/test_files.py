"""Saved files as files: damage to their bytes, and their permissions."""

import json
import os
import stat
import sys
import tracemalloc
from zipfile import ZipFile

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import regression
from tests.libraries import need

from .test_results import assert_same

posix = pytest.mark.skipif(os.name != "posix", reason="modes and owners are POSIX's")
# The zip's record for a member and the npy header within it end before this many bytes.
HEADER_BYTES = 200


@pytest.fixture
def fit(rng):
    return ef.ols(*regression(rng))


@pytest.fixture
def path(fit, tmp_path):
    ef.save(tmp_path / "model.npz", fit)
    return tmp_path / "model.npz"


def refused_flips(path, bits):
    """How many of these bits, flipped in turn, are refused. The others must change nothing."""
    whole, expected = path.read_bytes(), ef.load(path)
    messages = []
    with path.open("r+b", buffering=0) as file:
        for bit in bits:
            at = bit // 8
            file.seek(at)
            file.write(bytes([whole[at] ^ 1 << bit % 8]))
            try:
                loaded = ef.load(path)
            except ValueError as error:
                messages.append(str(error))
            else:
                assert_same(loaded, expected)
            file.seek(at)
            file.write(whole[at : at + 1])
    assert all("damaged" in message for message in messages)
    return len(messages)


def test_a_flipped_bit_in_the_header_of_a_large_member(rng, tmp_path):
    path = tmp_path / "model.npz"
    ef.save(path, ef.pca(rng.normal(size=(5, 2000)), 3))
    with ZipFile(path) as archive:
        start = archive.getinfo("components.npy").header_offset
    assert refused_flips(path, range(8 * start, 8 * (start + HEADER_BYTES))) > 8 * 128


@pytest.mark.parametrize("step", [53, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flipped_bit_anywhere(step, rng, tmp_path):
    path = tmp_path / "model.npz"
    ef.save(path, ef.moments(rng.normal(size=(5, 2))))
    bits = range(0, 8 * path.stat().st_size, step)
    assert refused_flips(path, bits) > len(bits) / 2


@pytest.mark.parametrize("shape", [b"(3,)", b"(5,)", b"(4000000000,)", b"(4,,"])
def test_a_wrong_shape_under_a_right_checksum_allocates_nothing(shape, path):
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    old = b"(4,), }" + b" " * 20
    assert old in members["coef.npy"]
    members["coef.npy"] = members["coef.npy"].replace(old, (shape + b", }").ljust(len(old)))
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            ef.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", [0, -1, 2.5, 3.0, 99.5, True, "3", None, float("nan")])
def test_a_format_that_never_was(version, path):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays["eigenfit"])) | {"format": version}
    np.savez(path, **arrays | {"eigenfit": json.dumps(header)})
    with pytest.raises(ValueError, match="damaged"):
        ef.load(path)


def test_a_file_that_was_compressed_or_transposed_still_opens(fit, path):
    with np.load(path) as archive:
        arrays = {name: np.array(array, order="F") for name, array in archive.items()}
    np.savez_compressed(path, **arrays)
    assert_same(ef.load(path), fit)


def test_a_missing_library_is_not_damage(path, monkeypatch):
    frame = need("pandas").DataFrame({"x": [*"aabb"], "y": [1, 3, 4, 9]})
    ef.save(path, ef.lm("y ~ x", frame))
    monkeypatch.setitem(sys.modules, "formulaic", None)
    fit = ef.load(path)
    with pytest.raises(ImportError, match="pip install formulaic"):
        fit.predict(frame)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@posix
def test_a_new_file_has_the_mode_of_the_umask(umask, path):
    assert mode(path) == 0o640


@posix
@pytest.mark.parametrize("kept", [0o600, 0o200, 0o664, 0o755], ids=oct)
def test_a_file_keeps_its_mode_and_its_draft_has_no_more(kept, umask, fit, path, monkeypatch):
    seen, write = [], np.savez

    def watch(file, **arrays):
        seen.extend(mode(draft) for draft in path.parent.iterdir() if draft != path)
        write(file, **arrays)

    monkeypatch.setattr(np, "savez", watch)
    os.utime(path, (0, 0))
    path.chmod(kept)
    ef.save(path, fit)
    assert seen == [mode(path)] == [kept]
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("read_only", [0o400, 0o444], ids=oct)
def test_a_read_only_file_is_refused_and_left_whole(read_only, fit, path):
    whole = path.read_bytes()
    path.chmod(read_only)
    with pytest.raises(PermissionError, match="read-only. Make it writable"):
        ef.save(path, ef.pca(np.eye(3)))
    assert path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


@posix
def test_a_link_is_followed(path):
    link, model = path.with_name("link"), ef.pca(np.eye(3))
    link.symlink_to(path)
    path.chmod(0o600)
    ef.save(link, model)
    assert link.is_symlink()
    assert mode(path) == 0o600
    assert_same(ef.load(path), model)


@posix
def test_only_a_file_is_replaced(fit, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(FileExistsError, match="not a file"):
            ef.save(other, fit)
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root gives files away")
def test_a_file_keeps_its_owner_and_group_or_the_group_gets_nothing(fit, path, monkeypatch):
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    ef.save(path, fit)
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o640)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    ef.save(path, fit)
    assert mode(path) == 0o600
