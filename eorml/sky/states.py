"""Seeds whose 21cmFAST skies cannot coincide.

21cmFAST does not start its generator from the seed. It uses the seed to pick one of 2²⁷ states
(`seed_rng_threads` in its rng.c), so about 32 seeds give each sky. Among 10⁵ training skies and
10³ calibration skies, a shared one is then more likely than not. Here each pool of seeds owns a
range of states, and a seed whose state lies outside its pool's range is replaced.
"""

from functools import lru_cache

import numpy as np

from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError

STATES = 2**27 - 1
# Finding a state takes as many random numbers as its value, so the small pools lie lowest.
POOLS = (range(2**23, STATES), range(2**22), range(2**22, 2**23))
BLOCK = 2**16


def lowest_state(seed: int, threads: int, limit: int) -> int | None:
    """The lowest of the states that 21cmFAST's threads take, or None if it is `limit` or more.

    GSL's `gsl_ran_choose` goes through the states in order, and takes each with a probability of
    (threads) / (states left). NumPy has the same Mersenne Twister, but GSL reads seed 0 as 4357.
    """
    twister = np.random.RandomState(seed or 4357)
    for start in range(0, limit, BLOCK):
        words = twister.randint(2**32, size=min(BLOCK, limit - start), dtype=np.uint32)
        bound = threads * 2**32 // (STATES + 1 - start - len(words))
        for index in np.flatnonzero(words <= bound).tolist():
            if (STATES - start - index) * (int(words[index]) / 2**32) < threads:
                return start + index
    return None


@lru_cache(maxsize=4096)
def in_pool(seed: int, pool: int, threads: int = 1) -> int:
    """`seed`, or the first seed derived from it, whose lowest state belongs to the pool."""
    if pool not in range(len(POOLS)):
        raise InputError(f"pool must be 0, 1 or 2, not {pool!r}")
    # More threads make the lowest state lower, so the ranges shrink to keep their chances.
    start, stop = POOLS[pool].start // threads, POOLS[pool].stop // threads
    candidate, attempt = seeds.check(seed), 0
    while True:
        if pool == 0:
            fits = lowest_state(candidate, threads, start) is None
        else:
            state = lowest_state(candidate, threads, stop)
            fits = state is not None and state >= start
        if fits:
            return candidate
        candidate = seeds.derive(seed, attempt, "redraw")
        attempt += 1
