import re

import pytest

from orchestrator.routing.request import RoutedRequest
from orchestrator.routing.request_table import RequestTable
from orchestrator.routing.states import TRANSITIONS, State
from tests.support.paths import ROOT
from workers.api.request import Request


def test_every_state_can_be_reached_and_closed():
    assert TRANSITIONS.keys() == set(State) == {State.HASHING}.union(*TRANSITIONS.values())
    assert [state for state in State if State.CLOSED not in TRANSITIONS[state]] == [State.CLOSED]


def test_a_change_that_is_not_in_the_table_is_refused_and_changes_nothing():
    table, routed = RequestTable(), RoutedRequest(Request("r", [1], 1), on_caught_up=None, on_close=None)
    table.add(routed)
    with pytest.raises(RuntimeError, match="'r' cannot go from hashing to running"):
        table.advance(routed, State.RUNNING)
    assert (routed.state, table.in_state(State.HASHING), table.by_attempt) == (State.HASHING, [routed], {})


def test_the_manuals_diagram_is_the_table():
    page = (ROOT / "docs/understand/routing.md").read_text()
    (diagram,) = re.findall(r"```mermaid\nstateDiagram-v2\n(.*?)```", page, re.DOTALL)
    arrows = [(state.value, to.value) for state, targets in TRANSITIONS.items() for to in targets]
    assert sorted(re.findall(r"(\w+) --> (\w+)", diagram)) == sorted(arrows)
