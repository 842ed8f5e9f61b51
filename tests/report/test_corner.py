"""Every drawn region holds the share of the samples that it claims."""

import numpy as np
import pytest
from matplotlib.contour import ContourSet
from matplotlib.path import Path

import eorml as eo

CASES = {
    "narrow": lambda a, b: (0.3 + 1e-3 * a, 0.6 + 1e-3 * b),
    "degenerate": lambda a, b: (0.1 * a + 0.5, 0.5 - 0.1 * a + 1e-4 * b),
    "curved": lambda a, b: (0.1 * a + 0.5, 0.1 + 0.05 * a**2 + 0.005 * b),
    "bounded": lambda a, b: (0.2 * abs(a), 1 - 0.1 * abs(b)),
    "bounded and tilted": lambda a, b: (0.5 + 0.1 * abs(a) + 0.03 * b, 0.2 * abs(a)),
    "two peaks": lambda a, b: (
        0.2 + 0.6 * (np.arange(len(a)) % 3 == 0) + 0.004 * a,
        0.5 + 0.02 * b,
    ),
    "long tails": lambda a, b: (0.5 + 0.01 * a / np.roll(b, 1), 0.5 + 0.01 * b / np.roll(a, 2)),
}


def drawn(case, count, seed):
    return np.column_stack(CASES[case](*np.random.default_rng(seed).standard_normal((2, count))))


def share_inside(path, samples):
    """By the even-odd rule, so that holes count as outside."""
    loops = path.to_polygons(closed_only=False)
    return (sum(Path(loop).contains_points(samples) for loop in loops) % 2).mean()


def shares(figure, samples):
    sets = [one for one in figure.axes[2].collections if isinstance(one, ContourSet)]
    lines = [path for one in sets if not one.filled for path in one.get_paths()]
    # Matplotlib simplifies polygons on the scale of a unit, which it takes for a pixel.
    for path in lines:
        path.should_simplify = False
    return [share_inside(path, samples) for path in lines]


@pytest.mark.parametrize("case", CASES)
def test_contours_hold_their_share_of_these_samples_and_of_fresh_ones(case, rng):
    samples = drawn(case, 10_000, 0)
    figure = eo.plot_posteriors(samples, ["a", "b"], prior=rng.random((500, 2)))
    np.testing.assert_allclose(shares(figure, samples), [0.95, 0.68], atol=0.005)
    np.testing.assert_allclose(shares(figure, drawn(case, 10_000, 1)), [0.95, 0.68], atol=0.02)
    for path in figure.axes[2].collections[0].get_paths():
        corners = path.vertices[path.codes != Path.CLOSEPOLY]
        slack = 1e-5 * np.ptp(samples, axis=0)
        assert (corners >= samples.min(0) - slack).all() and (
            corners <= samples.max(0) + slack
        ).all()


def test_overlaid_posteriors_on_a_logarithmic_axis(rng):
    wide, narrow = (np.exp(rng.normal(0, width, (1000, 2))) for width in (1, 0.01))
    prior = eo.Prior(a={"log_uniform": [0.01, 100]}, b=(0, 30)).sample(500, seed=0)
    figure = eo.plot_posteriors({"$wide": wide, "narrow": narrow}, "ab", truth=[1, 1], prior=prior)
    assert (figure.axes[2].get_xscale(), figure.axes[2].get_yscale()) == ("log", "linear")
    np.testing.assert_allclose(shares(figure, wide)[:2], [0.95, 0.68], atol=0.01)
    np.testing.assert_allclose(shares(figure, narrow)[2:], [0.95, 0.68], atol=0.01)
    figure.draw_without_rendering()


def test_a_constant_column_has_no_contour_and_bad_shapes_are_refused(rng):
    samples = np.column_stack([np.zeros(200), rng.random(200)])
    assert shares(eo.plot_posteriors(samples, "ab"), samples) == []
    with pytest.raises(eo.InputError, match="samples needs 3 columns"):
        eo.plot_posteriors(samples, "abc")
    with pytest.raises(eo.InputError, match="truth needs 2 columns"):
        eo.plot_posteriors(samples, "ab", truth=[1, 2, 3])


@pytest.mark.parametrize("width", [1e-300, 1e-15, 1e-11, 1e-7, 1])
def test_samples_that_collapse_onto_a_bound_are_drawn(width, rng):
    a, b = rng.standard_normal((2, 500))
    pinned = [(width * (a - 2.5)).clip(0), 1 - (width * (b - 1)).clip(0), 1 + width * a, a, 2 * a]
    figure = eo.plot_posteriors(np.column_stack(pinned), "abcde")
    drawn_paths = [p for axis in figure.axes for one in axis.collections for p in one.get_paths()]
    assert drawn_paths and all(np.isfinite(path.vertices).all() for path in drawn_paths)


def test_ellipses_hold_their_share_of_the_gaussian(rng):
    noise, slopes = rng.standard_normal((200, 2)), np.array([[[1, 0.9]], [[0.8, 1]]])
    found = eo.fisher(noise, noise[:5] + slopes, noise[:5] - slopes, [1, 1], names="ab")
    samples = rng.multivariate_normal([3, 4], found.covariance.numpy(), 20_000)
    lines = eo.plot_ellipses(found, {"a": 3, "b": 4}).axes[2].lines
    inside = [line.get_path().contains_points(samples).mean() for line in lines]
    np.testing.assert_allclose(inside, [0.95, 0.68], atol=0.01)
