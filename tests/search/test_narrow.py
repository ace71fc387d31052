import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.peers import first_wrong
from ettap.search.crash.narrow import MOST_GROUPS, failing_alone


def searched(count, breaks, suspect=None):
    """The answer, and the builds with the one that failed first. `breaks` is asked of a group."""
    trials = []

    def failing_among(groups):
        assert 0 < len(groups) <= MOST_GROUPS
        trials.append(groups)
        return next((group for group in groups if breaks(set(group))), [])

    return failing_alone(range(count), suspect, failing_among), 1 + len(trials)


def builds_of_bisection(places, culprit):
    asked = []
    assert first_wrong(places, lambda end: asked.append(end) or end >= culprit) == culprit
    return len(asked)


@pytest.mark.parametrize(
    ("places", "confirming"),
    [(4, 1), (5, 1), (7, 1), (8, 2), (9, 2), (15, 2), (21, 2), (22, 2), (65, 2), (300, 2)],
)
@pytest.mark.parametrize("units_in_a_place", [1, 3])
def test_no_position_takes_more_builds_than_bisection(places, confirming, units_in_a_place):
    """Bisection names only a fused group. Confirming takes one build, or two if a run fails."""
    for bad in range(count := places * units_in_a_place):
        found, builds = searched(count, lambda group, bad=bad: bad in group)

        assert found == bad
        assert builds + confirming <= builds_of_bisection(places, bad // units_in_a_place)


@given(st.data(), st.integers(1, 5000))
def test_a_right_suspect_takes_two_builds_and_a_wrong_one_costs_one(data, count):
    bad, suspect = (data.draw(st.integers(0, count - 1)) for _ in range(2))

    found, builds = searched(count, lambda group: bad in group, suspect)

    rounds = 1 + (count > MOST_GROUPS) + (count > MOST_GROUPS**2)
    assert found == bad
    assert builds <= (2 if suspect == bad else 2 + rounds)


@given(st.data(), st.integers(1, 80))
def test_whatever_the_faults_and_the_suspect_what_is_named_fails_alone(data, count):
    items = st.integers(0, count - 1)
    faults = data.draw(st.lists(st.sets(items, min_size=1, max_size=3), max_size=3))

    found, _ = searched(
        count, lambda group: any(f <= group for f in faults), data.draw(st.none() | items)
    )

    assert found is None or {found} in faults


def test_a_failure_that_shows_no_place_ends_the_search():
    assert failing_alone(range(9), None, lambda groups: [i for g in groups for i in g]) is None
