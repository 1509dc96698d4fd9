"""A saved program's large tensors are files of their own, and come back as they were."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from opgap.tasks.graphs.saving import read_program, save_program


class EveryKindOfTensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 128), nn.Linear(128, 256)
        self.head.weight = self.embedding.weight
        whole = torch.randn(256, 256)
        self.left, self.right = (nn.Parameter(it.T, False) for it in whole.chunk(2))
        self.register_buffer("keys", torch.zeros(128, 256, dtype=torch.bfloat16))
        self.register_buffer("values", torch.zeros_like(self.keys), persistent=False)
        self.mask = torch.rand(256, 256) > 0.5

    def forward(self, ids):
        logits = self.head(self.embedding(ids)) * self.mask[:1]
        self.keys.add_(logits.bfloat16())
        self.values.sub_(1)
        return logits @ self.left + logits @ self.right, self.keys + self.values


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    store, ids = open_store(tmp_path), torch.tensor([3])
    program = torch.export.export(EveryKindOfTensor(), (ids,))
    for key in "ab":
        with store.draft() as draft:
            save_program(program, draft)
            entry = store.commit(draft, Stored(entry=f"kind/{key}"))
    return program, lambda: read_program(lambda name: store.path(entry, name)), ids


def tensors_of(program):
    return program.state_dict | program.constants


def test_values_layouts_and_ties_come_back(saved):
    program, read, _ = saved
    before, after = tensors_of(program), tensors_of(read())
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        torch.testing.assert_close(after[name], tensor, rtol=0, atol=0, check_stride=True)
        assert (type(after[name]), after[name].requires_grad) == (
            type(tensor),
            tensor.requires_grad,
        )
    assert after["head.weight"].data_ptr() == after["embedding.weight"].data_ptr()


def test_equal_tensors_are_stored_once_and_a_write_changes_neither_the_other_nor_the_store(
    saved, tmp_path
):
    program, read, ids = saved
    assert len([*tmp_path.glob("blobs/*/tensor")]) == 4
    expected = program.module()(ids)
    for _ in range(2):
        torch.testing.assert_close(read().module()(ids), expected)


def test_a_program_that_is_saved_again_writes_only_the_tensors_that_have_changed(saved, tmp_path):
    program, store = saved[1](), open_store(tmp_path)
    tensors_of(program)["keys"].data[-1, -1] = 7
    with store.draft() as draft:
        save_program(program, draft)
        written = [it for it in draft.glob("*.tensor") if not it.is_symlink()]
        entry = store.commit(draft, Stored(entry="kind/again"))
    assert len(written) == 1
    assert [it.is_symlink() for it in tmp_path.glob("blobs/*/tensor")] == [False] * 5
    again = read_program(lambda name: store.path(entry, name))
    torch.testing.assert_close(tensors_of(again), tensors_of(program), rtol=0, atol=0)
    assert not tensors_of(saved[1]())["keys"].any()


def test_a_second_try_in_one_folder_leaves_the_blobs_whole(saved, tmp_path):
    with open_store(tmp_path).draft() as draft:
        save_program(saved[1](), draft)
        tensors_of(changed := saved[1]())["keys"].data.fill_(7)
        save_program(changed, draft)
    torch.testing.assert_close(tensors_of(saved[1]()), tensors_of(saved[0]), rtol=0, atol=0)


def test_files_outside_a_store_are_not_linked_and_links_are_not_needed(
    saved, tmp_path, monkeypatch
):
    def saved_in(name, program):
        (folder := tmp_path / name).mkdir()
        save_program(program, folder)
        assert not any(it.is_symlink() for it in folder.iterdir())
        return read_program(folder.joinpath)

    saved_in("again", saved_in("outside", saved[0]))
    monkeypatch.setattr("os.symlink", Mock(side_effect=PermissionError))
    again = saved_in("without links", saved[1]())
    torch.testing.assert_close(tensors_of(again), tensors_of(saved[0]), rtol=0, atol=0)
