"""The branch tree, on rows made by hand."""

import weakref

from langgraph_evidence.history.branches import BranchTree, Outline, numbered
from langgraph_evidence.record.rows import Row, row_body


def checkpoint(seq, id, parent):
    fields = {"v": 1, "kind": "checkpoint", "time": "", "checkpoint": id, "parent": parent}
    return Row("t", seq, row_body(fields))


def test_a_checkpoint_that_is_saved_twice_is_no_fork():
    rows = [checkpoint(1, "a", None), checkpoint(2, "b", "a"), checkpoint(3, "b", "a")]
    tree = BranchTree(rows)
    assert tree.children(rows[0]) == [rows[2]]
    assert list(tree.abandoned()) == []
    assert [branch for _, branch, _ in numbered(rows)] == [1, 1, 1]


def test_a_fork_from_before_the_stretch_abandons_all_that_precedes_it():
    tree = BranchTree([Outline(50, "m", "l"), Outline(60, "n", "b", "forking run")])
    assert list(tree.abandoned()) == [(range(60), "forking run")]


def test_checkpoints_that_name_each_other_as_parents_give_a_path_that_ends():
    tree = BranchTree([Outline(1, "a", "b"), Outline(2, "b", "a")])
    assert [one.checkpoint for one in tree.path_to(tree.by_id["b"])] == ["a", "b"]


def test_numbering_branches_keeps_no_rows_that_it_has_handed_out():
    placed = numbered(checkpoint(seq, str(seq), str(seq - 1)) for seq in range(1, 10))
    first = weakref.ref(next(placed)[0])
    next(placed)
    assert first() is None
