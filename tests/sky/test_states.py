"""Seeds whose 21cmFAST skies cannot coincide."""

import numpy as np
import pytest
import torch

import eorml as eo
from eorml.sky import states

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOX = {"cells": 8, "box_mpc": 48, "redshift": 8.0}
TWINS = (928586, 2033642)  # Found by replaying the first 227 states of two million seeds.


def test_seeds_with_one_state_give_one_sky_until_they_are_put_in_pools():
    sky = eo.Simulator(**BOX)
    assert [states.lowest_state(seed, 1, 1000) for seed in TWINS] == [28, 28]
    first, second = (sky(seed=seed).brightness_mk for seed in TWINS)
    assert torch.equal(first, second)
    training, scoring = sky.distinct_seed(TWINS[0], 0), sky.distinct_seed(TWINS[1], 1)
    assert scoring == TWINS[1]
    assert not torch.equal(sky(seed=training).brightness_mk, second)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_replay_is_gsls_choice(threads, monkeypatch):
    monkeypatch.setattr(states, "STATES", 3000)
    monkeypatch.setattr(states, "BLOCK", 128)
    for seed in range(1, 40):
        uniform = np.random.RandomState(seed).randint(2**32, size=3000, dtype=np.uint32) / 2**32
        taken = next(state for state, u in enumerate(uniform) if (3000 - state) * u < threads)
        assert states.lowest_state(seed, threads, 3000) == taken
        assert states.lowest_state(seed, threads, taken) is None
    assert states.lowest_state(0, threads, 3000) == states.lowest_state(4357, threads, 3000)


@pytest.mark.parametrize("threads", [1, 4])
def test_pools_never_share_a_state(threads, monkeypatch):
    # With 2¹² states, 300 seeds in each pool would otherwise share dozens.
    monkeypatch.setattr(states, "STATES", 2**12)
    monkeypatch.setattr(states, "POOLS", (range(2**9, 2**12), range(2**8), range(2**8, 2**9)))
    uncached = states.in_pool.__wrapped__
    chosen = [
        [uncached(seed, pool, threads) for seed in range(300 * pool, 300 * pool + 300)]
        for pool in range(3)
    ]
    used = [{states.lowest_state(seed, threads, 2**12) for seed in pool} for pool in chosen]
    assert len(set.union(*used)) == sum(map(len, used))
    assert np.mean(np.array(chosen[0]) == np.arange(300)) > 0.8


def test_only_21cmfasts_initial_conditions_change_a_seed():
    own = eo.Simulator(**BOX, engine="torch", device="cpu")
    borrowed = own.replace(initial_conditions="21cmfast")
    assert own.distinct_seed(TWINS[0], 0) == TWINS[0]
    assert borrowed.distinct_seed(TWINS[0], 0) == states.in_pool(TWINS[0], 0) != TWINS[0]
    assert (own.can_crash, borrowed.can_crash) == (False, True)
