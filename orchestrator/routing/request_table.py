"""A router's open requests. Every change of a request's state goes through here."""

from orchestrator.routing.request import RoutedRequest
from orchestrator.routing.states import ON_WORKER, TRANSITIONS, State
from transfer.protocol.transitions import check_transition


class RequestTable:
    """The indexes follow from the requests' states, so nothing else may write either."""

    def __init__(self) -> None:
        self.by_attempt: dict[str, RoutedRequest] = {}
        """The requests that are on a worker, by the id that their outputs carry."""
        self._by_state: dict[State, dict[RoutedRequest, None]] = {state: {} for state in State}

    def __len__(self) -> int:
        return sum(map(len, self._by_state.values()))

    def in_state(self, *states: State) -> list[RoutedRequest]:
        """Within a state, those that have been in it longest come first."""
        return [routed for state in states for routed in self._by_state[state]]

    def count(self, state: State) -> int:
        return len(self._by_state[state])

    def add(self, routed: RoutedRequest) -> None:
        self._by_state[routed.state][routed] = None

    def advance(self, routed: RoutedRequest, state: State) -> None:
        check_transition(TRANSITIONS, routed.state, state, routed.request.id)
        del self._by_state[routed.state][routed]
        if state in ON_WORKER:
            self.by_attempt[routed.attempt_id] = routed
        elif routed.state in ON_WORKER:
            del self.by_attempt[routed.attempt_id]
        routed.clear_deadline()
        routed.timeline.advance(state)
        routed.state = state
        if state is not State.CLOSED:
            self.add(routed)
