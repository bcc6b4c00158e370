import torch
from hypothesis import given
from hypothesis import strategies as st

from immo.models.inputs import common_length
from immo.models.prefixes import PrefixCache

keys = st.lists(st.integers(0, 1), min_size=1, max_size=8).map(tuple)
EIGHT_TOKENS_A_MEGABYTE = 2**15


def store(cache, key, width=1):
    cache.store(key, torch.tensor(key, dtype=torch.float32).view(1, 1, -1, 1).expand(1, 1, -1, width))


def found(cache, key):
    return tuple(token for piece in cache.longest(key) for token in piece[0, 0, :, 0].tolist())


@given(st.lists(keys, max_size=8), keys, st.integers(1, 4))
def test_the_longest_common_prefix_is_found(stored, wanted, block_tokens):
    cache = PrefixCache(1, block_tokens)
    for key in stored:
        store(cache, key)
    length = max((common_length([wanted, key]) for key in stored), default=0)
    assert found(cache, wanted) == wanted[:length]


@given(st.lists(st.tuples(keys, keys), min_size=8, max_size=24), st.integers(1, 4), st.integers(1, 3))
def test_what_eviction_leaves_is_still_a_prefix(steps, block_tokens, scale):
    cache = PrefixCache(1, block_tokens)
    for stored, wanted in steps:
        store(cache, stored, scale * EIGHT_TOKENS_A_MEGABYTE)
        known = found(cache, wanted)
        assert known == wanted[: len(known)]


def test_the_least_recently_used_prefix_goes_when_memory_is_full():
    cache, width = PrefixCache(1), 4 * EIGHT_TOKENS_A_MEGABYTE
    for key in [(1,), (2,)]:
        store(cache, key, width)
    cache.longest((1,))
    store(cache, (3,), width)
    assert [found(cache, (n,)) for n in (1, 2, 3)] == [(1,), (), (3,)]


def test_prompts_that_begin_alike_share_memory():
    cache, prompts = PrefixCache(1, block_tokens=2), [(1, 2, 3, 4, last) for last in range(4)]
    for prompt in prompts:
        store(cache, prompt, EIGHT_TOKENS_A_MEGABYTE)
    assert [found(cache, prompt) for prompt in prompts] == prompts
