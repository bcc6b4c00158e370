import torch
from hypothesis import given
from hypothesis import strategies as st

from immo.agents.inputs import common_length
from immo.agents.prefixes import PrefixCache

keys = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


def states(key, width=1):
    return torch.tensor(key, dtype=torch.float32).view(1, 1, -1, 1).expand(1, 1, -1, width)


@given(st.lists(keys, max_size=8), keys)
def test_the_longest_common_prefix_is_found(stored, wanted):
    cache = PrefixCache(1)
    for key in stored:
        cache.store(key, states(key))
    found = cache.longest(wanted)
    length = max((common_length([wanted, key]) for key in stored), default=0)
    assert ([] if found is None else found.flatten().tolist()) == list(wanted[:length])


def test_the_least_recently_used_prefix_goes_when_memory_is_full():
    cache, width = PrefixCache(1), 2**17
    for key in [(1,), (2,)]:
        cache.store(key, states(key, width))
    cache.longest((1,))
    cache.store((3,), states((3,), width))
    assert [cache.longest((n,)) is not None for n in (1, 2, 3)] == [True, False, True]
