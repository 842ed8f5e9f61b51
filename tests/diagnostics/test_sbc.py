import numpy as np
import pytest
import torch

import eorml as eo


def posteriors(rng, count=1000, samples=200, shift=0.0, scale=1.0):
    """Truths and Gaussian posteriors, exact but for the last parameter's shift and scale."""
    centre = rng.standard_normal((count, 3))
    draws = rng.standard_normal((count, samples, 3)) * [1, 1, scale] + [0, 0, shift]
    return centre + rng.standard_normal((count, 3)), centre[:, None] + draws


def test_exact_posteriors_fail_at_the_stated_rate(rng):
    failed = [not eo.sbc(*posteriors(rng, 100, 20), significance=0.1).passed for _ in range(300)]
    assert 0.05 < np.mean(failed) < 0.14


@pytest.mark.parametrize(
    ("shift", "scale", "fault"),
    [
        (0.3, 1, "biased high"),
        (-2.0, 1, "biased low"),
        (0, 0.7, "over-confident"),
        (0, 0.1, "over-confident"),
        (0, 1.4, "under-confident"),
    ],
)
def test_each_fault_is_named_and_sized(rng, shift, scale, fault):
    result = eo.sbc(*posteriors(rng, 2000, shift=shift, scale=scale), names="abc")
    assert [one.fault for one in result.parameters] == [None, None, fault]
    assert not result.passed
    assert f"c is {fault}" in result.verdict
    if scale > 0.5:
        assert result.parameters[2].bias_sigma == pytest.approx(shift, abs=0.12)
    if not shift and scale > 0.5:
        assert result.parameters[2].width_ratio == pytest.approx(scale, rel=0.1)


def test_a_significant_error_within_the_tolerance_passes(rng):
    data = posteriors(rng, 40_000, 20, shift=0.05)
    assert eo.sbc(*data).parameters[2].p_value < 1e-6
    assert eo.sbc(*data).passed
    assert not eo.sbc(*data, tolerance=0.005).passed


def test_few_samples_and_ties_do_not_bias_coverage(rng):
    result = eo.sbc(
        rng.integers(0, 3, (20_000, 1)), rng.integers(0, 3, (20_000, 20, 1)), tolerance=0
    )
    assert result.passed
    assert result.parameters[0].coverage_95 == pytest.approx(0.95, abs=0.005)


def test_heavy_tails_fail_though_the_core_is_right(rng):
    theta, samples = posteriors(rng, 2000)
    theta[:80, 2] += rng.choice([-6, 6], 80)
    result = eo.sbc(theta, samples, names="abc")
    assert "c is over-confident" in result.verdict
    assert result.parameters[2].coverage_95 == pytest.approx(0.91, abs=0.015)


def test_wrong_correlations_fail_only_jointly(rng):
    theta = rng.standard_normal((3000, 1)) + 0.1 * rng.standard_normal((3000, 4))
    samples = 1.01**0.5 * rng.standard_normal((3000, 100, 4))
    result = eo.sbc(theta, samples)
    assert not any(one.fault for one in result.parameters)
    assert result.joint.failed
    assert "wrong correlations" in result.verdict


def test_returning_the_prior_fails_once_the_data_are_given(rng):
    theta, ignorant = rng.standard_normal((1000, 2)), rng.standard_normal((1000, 100, 2))
    x = theta + 0.5 * rng.standard_normal(theta.shape)
    assert eo.sbc(theta, ignorant).passed
    assert not eo.sbc(theta, ignorant, x=x).passed
    assert eo.sbc(theta, 0.8 * x[:, None] + 0.2**0.5 * ignorant, x=x, tolerance=0).passed


def test_joint_coverage_is_that_of_sbi(rng):
    from sbi.diagnostics.tarp import _run_tarp

    theta, samples = posteriors(rng, 2000, scale=0.3)
    samples, theta = samples / theta.std(0), theta / theta.std(0)
    references = rng.standard_normal(theta.shape)
    ours = eo.sbc(theta, samples, references=references).joint.quantiles
    arrays = map(torch.from_numpy, (samples.swapaxes(0, 1), theta, references))
    coverage, levels = _run_tarp(*arrays, num_bins=20)
    np.testing.assert_allclose((ours[:, None] <= levels.numpy()).mean(0), coverage, atol=0.006)
    assert (coverage - levels).abs().max() > 0.02


def test_too_few_skies_neither_pass_nor_fail(rng):
    result = eo.sbc(*posteriors(rng, 10))
    assert (result.status, result.passed) == ("inconclusive", False)


def test_swapped_axes_are_refused(rng):
    theta, samples = posteriors(rng, 50)
    with pytest.raises(eo.InputError, match="observations, samples, parameters"):
        eo.sbc(theta, samples.swapaxes(0, 1))
