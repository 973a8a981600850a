from streamcell.stream.entries import dumped_in
from streamcell.stream.state import KeyedState, MemoryBudget
from tests.stream.trace import Trace


def test_idle_keys_spill_past_the_budget_and_come_back():
    state = KeyedState(Trace(), MemoryBudget(limit=50_000))
    state[None]["shared"] = True
    for key in range(5000):
        state[str(key)]["value"] = key
        assert state["busy"] is state.in_memory("busy")
    state.rebalance()
    assert state.nbytes <= 50_000
    assert (len(state), state.spilled) == (5002, 4952)
    assert state.in_memory(None) == {"shared": True}
    assert dumped_in(state.keeper, state.entry("7")) == {"value": 7}
    assert [state[str(key)]["value"] for key in range(5000)] == list(range(5000))
    state.close()


def test_a_small_step_keeps_its_keys_when_a_large_one_overdraws():
    budget = MemoryBudget(limit=100_000)
    small, large = KeyedState(Trace(), budget), KeyedState(Trace(), budget)
    for key in range(500):
        small[str(key % 10)]["seen"] = large[str(key)]["seen"] = True
    large.rebalance()
    assert small.spilled == 0
    assert small.nbytes + large.nbytes <= budget.limit
    large.close()


def test_peeking_keeps_and_changes_nothing():
    state = KeyedState(Trace(), MemoryBudget())
    assert state.peek("unknown") == {}
    assert (len(state), state.changes) == (0, 0)


class Loading(Trace):
    loads = 0

    def load_state(self, key, dumped):
        self.loads += 1
        return dumped


def loads_in_turn(state, operator, keys):
    before = operator.loads
    for place, key in enumerate(keys):
        state[str(key)]["seen"] = True
        if place % 7 == 0:
            state.rebalance()
    return operator.loads - before


def test_keys_that_take_turns_load_only_what_does_not_fit_and_new_ones_displace_idle_ones():
    operator = Loading()
    state = KeyedState(operator, MemoryBudget(limit=100_000))
    loads = [loads_in_turn(state, operator, range(120)) for _ in range(10)]
    assert max(loads[2:]) <= 25
    loads_in_turn(state, operator, [*range(200, 290), *range(120)] * 3)
    assert [loads_in_turn(state, operator, range(200, 290)) for _ in range(4)][-1] == 0
    state.close()
