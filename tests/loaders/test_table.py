import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import packmix
from packmix.schemas.errors import JobError, StorageError

from .datasets import kinds_table, speech_table


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_rows_of_every_split_are_found_by_id(speech):
    codec, table = speech.codec("embedding"), speech.table("embedding")
    packed = codec.encode(speech_table()["embedding"].to_pylist())
    ids = np.array([[1346, 0, 5], [5, 1100, 77]], np.uint32)
    assert len(table) == 1347
    assert_array_equal(table.lookup(ids, decode=False), packed[ids], strict=True)
    assert_array_equal(table.lookup(ids), codec.decode(packed[ids]), strict=True)
    assert (table.lookup(5).shape, table.lookup([]).shape) == ((16,), (0, 16))


@pytest.mark.parametrize("unknown", [-1, 1347, 2**63, 2**64 + 5])
def test_an_unknown_id_is_an_error(speech, unknown):
    with pytest.raises(KeyError, match=f"no row has id {unknown};"):
        speech.table("embedding").lookup([3, unknown])


@pytest.mark.parametrize("ids", [[1.5], np.array([1.0]), ["1"], [True], [None]])
def test_ids_of_another_type_are_refused(speech, ids):
    with pytest.raises(JobError, match="holds integers"):
        speech.table("embedding").lookup(ids)


def test_text_keys_repeated_rows_and_missing_rows(kinds):
    batches = [*kinds.batches("train"), *kinds.batches("valid")]
    names = np.concatenate([batch["name"] for batch in batches])
    assert len(kinds.table("gappy")) == len(set(names)) < len(names)
    for group in ("gappy", "grid"):
        expected = np.concatenate([batch[group] for batch in batches])
        assert_array_equal(kinds.table(group).lookup(names), expected, strict=True)
    assert kinds_table()["gappy"][50].as_py() is None
    with pytest.raises(JobError, match="'row 50' are missing"):
        kinds.table("gappy").lookup(["row 49", "row 50"], decode=False)
    with pytest.raises(KeyError, match="no row has name 'row 60'"):
        kinds.table("gappy").lookup(["row 60"])
    with pytest.raises(JobError, match="holds frames"):
        kinds.table("frames")


def test_the_file_is_written_once_and_pickles_only_name_it(speech, reads):
    first = speech.table("embedding")
    reads.clear()
    pickled = pickle.dumps(speech.table("embedding"))
    assert not reads
    assert first.path.read_bytes()[:64] not in pickled
    assert_array_equal(pickle.loads(pickled).lookup([1, 2]), first.lookup([1, 2]))


def test_a_damaged_file_is_written_again(speech):
    path = speech.table("embedding").path
    sound = path.read_bytes()
    for damaged in (b"", sound[:-9], b"?" + sound[1:]):
        path.write_bytes(damaged)
        assert speech.table("embedding").path.read_bytes() == sound


def test_a_cache_that_cannot_be_written_is_explained(speech, tmp_path):
    (tmp_path / "tables").write_text("a file")
    with pytest.raises(StorageError, match="`cache_dir`"):
        packmix.open(str(speech.output), cache_dir=tmp_path).table("embedding")
