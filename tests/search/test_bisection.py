import math

from hypothesis import given, settings
from hypothesis import strategies as st

from ettap.search.bisection import smallest_failing

ITEMS = list(range(60))


@settings(max_examples=200)
@given(
    faults=st.lists(
        st.sets(st.sampled_from(ITEMS), min_size=1, max_size=3), min_size=1, max_size=3
    ),
    width=st.integers(1, 5),
)
def test_it_finds_one_whole_fault_and_nothing_else_in_few_rounds(faults, width):
    rounds = []

    def fail(sets):
        rounds.append(len(sets))
        return [any(fault <= set(chosen) for fault in faults) for chosen in sets]

    found = smallest_failing(ITEMS, fail, width)

    assert set(found) in faults
    assert found[-1] == min(map(max, faults))
    assert max(rounds) <= width
    assert len(rounds) <= len(found) * (math.ceil(math.log(len(ITEMS), width + 1)) + 2)


@settings(max_examples=100)
@given(st.randoms(use_true_random=False))
def test_whatever_the_trials_say_the_result_fails(random):
    answers = {tuple(ITEMS): True}

    def fail(sets):
        return [answers.setdefault(tuple(chosen), random.random() < 0.3) for chosen in sets]

    assert answers[tuple(smallest_failing(ITEMS, fail))]
