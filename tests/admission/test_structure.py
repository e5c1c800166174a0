"""Each of admission's records is written in one file, and the tuned constants are all in use."""

import ast
from pathlib import Path

import pytest

from router import admission
from router.admission import tuning
from router.admission.conversations.tracker import Conversation
from router.admission.replica.flight import Flight
from router.admission.slices import Slicing
from router.admission.ticket import Ticket

ROUTER = Path(admission.__file__).parent.parent
NOT_RECORDS = ("self", "record", "_record", "demand", "attempt", "probe", "request", "submit")
TREES = {
    path.name if "admission" in path.parts else str(path): ast.parse(path.read_text()) for path in ROUTER.rglob("*.py")
}


@pytest.mark.parametrize(
    ("record", "writer"),
    [(Ticket, "ticket.py"), (Flight, "progress.py"), (Slicing, "slices.py"), (Conversation, "tracker.py")],
)
def test_a_record_has_one_writer(record, writer):
    fields = set(record.__annotations__)
    writers = {
        name
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields
        if ast.unparse(node.value).split(".")[-1] not in NOT_RECORDS
    }
    assert writers <= {writer}


def test_every_tuned_constant_is_used():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in nodes if ast.unparse(node.value) == "tuning"}
    assert used == {name for name in vars(tuning) if name.isupper()}
