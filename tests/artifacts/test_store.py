import json

import pytest

from opgap.artifacts.formats import StoreError
from opgap.artifacts.keys import digest
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from opgap.configs.loading import Request
from opgap.flows.starting import start_afresh

ENTRY = Stored(entry="kind/key")


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path)


def put(store, content):
    with store.draft() as draft:
        (draft / "file").write_bytes(content)
        store.commit(draft, ENTRY)


def test_an_entry_appears_whole_or_not_at_all(store):
    def interrupted():
        with store.draft() as draft:
            (draft / "file").write_bytes(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (store.find(ENTRY.entry, Stored), store.names("drafts")) == (None, [])
    put(store, b"whole")
    assert store.find(ENTRY.entry, Stored) == ENTRY


def test_the_first_writer_of_a_key_wins(store):
    put(store, b"first")
    put(store, b"second")
    assert store.path(ENTRY, "file").read_bytes() == b"first"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("file", b"whale"),
        ("file", b""),
        ("file", None),
        ("manifest.json", b"{"),
        ("manifest.json", b"[]"),
        ("manifest.json", b'{"format": 1, "files": 3, "result": []}'),
        ("manifest.json", None),
    ],
)
def test_a_damaged_entry_is_noticed_and_can_be_stored_again(store, name, content):
    put(store, b"whole")
    damaged = store.path(ENTRY, name)
    damaged.unlink() if content is None else damaged.write_bytes(content)
    assert store.find(ENTRY.entry, Stored) is None
    put(store, b"whole")
    assert store.path(ENTRY, "file").read_bytes() == b"whole"


def test_a_changed_figure_in_a_manifest_is_noticed(store):
    put(store, b"whole")
    manifest = store.path(ENTRY, "manifest.json")
    manifest.write_text(manifest.read_text().replace("kind/key", "kind/kez"))
    assert store.find(ENTRY.entry, Stored) is None


def test_a_file_in_place_of_an_entry_makes_way(store):
    store.write(ENTRY.entry, b"stray")
    put(store, b"whole")
    assert (store.path(ENTRY, "file").read_bytes(), store.names("drafts")) == (b"whole", [])


def test_a_store_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="--store"):
        open_store(tmp_path / "file").prepare()


def test_a_digest_sees_where_chunks_end():
    assert digest([b"ab", b"c"]) != digest([b"a", b"bc"])


def test_a_run_that_stopped_early_has_no_pass(store):
    report = start_afresh(store, Request(file="demo")).create_run(store, None).report()
    assert ({cell.verdict for cell in report.cells}, report.finished) == ({"not_run"}, None)
    assert (report.fails(), len(report.failing_cells())) == (True, 6)


def test_a_run_from_a_later_release_asks_for_an_upgrade(store):
    run = start_afresh(store, Request(file="demo")).create_run(store, None)
    store.write(f"{run.folder}/run.json", json.dumps({"format": 99}).encode())
    with pytest.raises(StoreError, match="Upgrade opgap"):
        run.report()
