import sys

import pytest

from ettap._cpython import on_a_roomy_stack


def calls_at_every_depth(depth=600):
    for _ in range(200):
        (lambda: None)()
    return depth and calls_at_every_depth(depth - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts page faults.")
def test_calls_on_a_roomy_stack_map_no_memory():
    import resource

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    on_a_roomy_stack(calls_at_every_depth)

    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 100
