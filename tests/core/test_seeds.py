from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsbench.core.seeds import counter_hash, draw_distinct, splitmix64


def test_splitmix64_gives_the_reference_generators_first_outputs():
    states = np.arange(3, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    assert splitmix64(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(0, 40))
def test_draw_distinct_is_a_fisher_yates_shuffle(seed, count, spare):
    bits = counter_hash(seed, np.arange(count))
    deck = list(range(count + spare))
    for step, value in enumerate(bits.tolist()):
        other = step + value % (len(deck) - step)
        deck[step], deck[other] = deck[other], deck[step]
    assert draw_distinct(bits, count + spare).tolist() == deck[:count]


def test_every_ordered_draw_is_equally_likely():
    draws = draw_distinct(counter_hash(1, np.arange(30_000)[:, None], np.arange(3)), 5)
    counts = Counter(map(tuple, draws.tolist()))
    assert len(counts) == 5 * 4 * 3
    assert stats.chisquare(list(counts.values())).pvalue > 0.01
