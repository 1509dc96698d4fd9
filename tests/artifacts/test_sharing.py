"""Equal bytes are stored once, and every file comes back whole."""

import os
import shutil
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opgap.artifacts import keys
from opgap.artifacts.runs.pruning import plan_pruning
from opgap.artifacts.store.local import DamagedEntry, Stored
from opgap.artifacts.store.opening import open_store
from tests.helpers import opgap_command, rerun

WEIGHTS = [np.random.default_rng(seed).bytes(200_000) for seed in range(4)]
PIECES = st.lists(st.sampled_from([*WEIGHTS, bytes(150_000)]) | st.binary(max_size=99), max_size=6)


def put(store, key, name, content, like=None):
    with store.draft() as draft:
        (draft / name).write_bytes(content)
        return store.commit(draft, Stored(entry=f"kind/{key}"), like)


def get(store, stored, name):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as own:
        patch.setattr(tempfile, "tempdir", own)
        return store.path(stored, name).read_bytes()


def size_of(store, without=()):
    return sum(size for path, size in store.file_sizes().items() if not path.startswith(without))


@settings(max_examples=25)
@given(first=PIECES, second=PIECES)
def test_any_two_programs_come_back_whole(tmp_path_factory, first, second):
    store = open_store(tmp_path_factory.mktemp("store"))
    contents = b"".join(first), b"".join(second)
    for name in ("program.pte", "program.pt2"):
        one = put(store, f"one {name}", name, contents[0])
        other = put(store, f"other {name}", name, contents[1], like=one)
        assert (get(store, one, name), get(store, other, name)) == contents
        assert store.find(other.entry, Stored) == other


def test_weights_are_found_wherever_another_program_has_them(tmp_path):
    store = open_store(tmp_path)
    shipped = put(store, "shipped", "program.pte", b"".join(WEIGHTS))
    put(store, "tapped", "program.pte", bytes(48) + b"".join(reversed(WEIGHTS)), like=shipped)
    assert size_of(store) < 950_000


@pytest.mark.parametrize("damage", [lambda it: it[:-1], lambda it: it[:9] + b"?" + it[10:], None])
@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_damaged_blob_is_noticed_by_all_who_share_it_and_mended(tmp_path, damage, is_fetched):
    store, content = open_store(tmp_path), b"".join(WEIGHTS)
    one, other = (put(store, key, "program.pt2", content) for key in "ab")
    blob = max(tmp_path.glob("blobs/*/*"), key=lambda it: it.stat().st_size)
    blob.write_bytes(damage(blob.read_bytes())) if damage else blob.unlink()
    if is_fetched:
        with pytest.raises(DamagedEntry, match="opgap rerun"):
            get(store, one, "program.pt2")
    assert store.find(one.entry, Stored) is None
    put(store, "a", "program.pt2", content)
    assert get(store, one, "program.pt2") == get(store, other, "program.pt2") == content


def test_a_blob_that_was_intact_is_read_again_once_it_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_COARSEST_FILE_TIME_SECONDS", 0.05)
    store = open_store(tmp_path)
    stored = put(store, "a", "program.pte", WEIGHTS[0])
    time.sleep(0.1)
    assert store.find(stored.entry, Stored) == stored
    (blob,) = tmp_path.glob("blobs/*/*")
    before = blob.stat()
    blob.write_bytes(WEIGHTS[1])
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.1)
    assert store.find(stored.entry, Stored) is None


def test_a_night_stores_the_weights_once_beside_each_program_that_is_shipped(sweep, tmp_path):
    store, random = open_store(tmp_path / "store"), np.random.default_rng(0)
    (tmp_path / "test").mkdir()
    np.save(tmp_path / "calibration.npy", random.standard_normal((4, 1, 512), np.float32))
    model = {"source": "tests.models.shapes:heavy", "inputs": str(tmp_path / "test")}
    model["calibration"] = str(tmp_path / "calibration.npy")

    def night(sample=None):
        if sample:
            np.save(tmp_path / "test" / sample, random.standard_normal((1, 512), np.float32))
        before = size_of(store)
        run = sweep([model], ["xnnpack-fp32", "xnnpack-int8"], store=store.root)
        assert [cell.verdict for cell in run.cells] == ["pass", "pass"]
        return run, size_of(store) - before

    first, added = night("1.npy")
    shipped = sum(cell.program_bytes for cell in first.cells)
    assert added < 2.1 * shipped
    assert night()[1] < 0.02 * added
    before = size_of(store, without="runs/")
    last, _ = night("2.npy")
    assert size_of(store, without="runs/") - before < 0.07 * shipped
    assert [it.files.program for it in last.cells] == [it.files.program for it in first.cells]

    plan_pruning(store, timedelta(0), None).carry_out(store)
    assert not Path(first.cells[0].files.reference).exists()
    moved = shutil.move(store.root, tmp_path / "moved")
    assert {it for cell in rerun(moved).cells for it in cell.stages.values()} == {"cached"}
    sweep(["tests.models.shapes:tiny"], ["portable-fp32"], store=moved)
    sweep(["tests.models.shapes:tiny"], ["portable-fp32"], store=moved)
    store = open_store(moved)
    plan_pruning(store, timedelta(0), None).carry_out(store)
    assert size_of(store, without="runs/") < 0.05 * shipped


def test_no_repro_is_made_of_a_damaged_entry(nights, tmp_path):
    store = shutil.copytree(nights.store, tmp_path / "store")
    for file in store.glob("handles/*/reference.parquet"):
        file.write_bytes(file.read_bytes()[:-1])
    run = nights.runs[1]
    done = opgap_command("repro", run.id, run.cells[0].name, "--store", store, cwd=tmp_path)
    assert (done.returncode, "was damaged. 'opgap rerun'" in done.stderr) == (1, True)
