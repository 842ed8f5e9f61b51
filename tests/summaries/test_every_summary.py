"""What holds for all summaries."""

import numpy as np
import pytest
import torch
from support import white

import eorml as eo
from eorml.pipeline.recipe import SUMMARIES

EDGES = [0.2, 0.6, 1.0]
ALL = [
    eo.PowerSpectrum1D(k_edges=EDGES),
    eo.PowerSpectrum2D(k_perp_edges=EDGES, k_par_edges=EDGES),
    eo.CrossPower(k_edges=EDGES),
    eo.Bispectrum(k_edges=EDGES, triangles="all", normalised=True),
    eo.MinkowskiFunctionals(),
    eo.BubbleSizes(edges_mpc=[1, 3, 9]),
    eo.Moments(smoothing_mpc=[0, 2]),
    eo.WaveletScattering(scales_mpc=[2, 4], max_degree=1),
    eo.Maps(shape=(3, 2, 4)),
]
each = pytest.mark.parametrize("summary", ALL, ids=lambda summary: summary.kind)


def test_these_are_all_that_a_recipe_can_name():
    wrappers = {"custom", "compressor", "reconstructed", "imnn"}
    assert {summary.kind for summary in ALL} | wrappers == set(SUMMARIES)


@each
def test_a_batch_of_cones_is_each_section_of_each_member(summary):
    cones = white((2, 3, 11, 14, 31), cone=True)
    whole = summary.replace(chunks=2)(cones)
    parts = [summary(cones[1][2].section(cut)) for cut in (slice(0, 15), slice(15, 30))]
    torch.testing.assert_close(whole.values[1, 2], torch.cat([part.values for part in parts]))
    assert {len(column) for column in whole.bins.values()} == {whole.values.shape[-1]}
    assert whole.redshift.unique().tolist() == cones.redshifts[[7, 22]].tolist()


@each
def test_the_truth_is_not_read_and_the_cube_not_changed(summary):
    values = white((10, 10, 10)).brightness_mk
    first, second = (
        summary(eo.Cube(v, 2.0, 8.0, neutral_fraction=torch.rand(10, 10, 10)))
        for v in (values.clone(), values)
    )
    assert torch.equal(first.values, second.values)
    assert torch.equal(values, white((10, 10, 10)).brightness_mk)


@each
def test_a_fully_ionised_sky_gives_numbers(summary):
    assert (summary(eo.Cube(torch.zeros(10, 10, 10), 2.0, 8.0)).values == 0).float().mean() > 0.5
    assert summary(eo.Cube(torch.zeros(10, 10, 10), 2.0, 8.0)).values.isfinite().all()


@each
def test_voxels_that_became_nan_are_counted(summary):
    cube = white((10, 10, 10))
    cube.brightness_mk[0, 0, :2] = torch.nan
    with pytest.raises(eo.InputError, match="2 NaN"):
        summary(cube)


@each
def test_it_has_a_plot_with_labelled_axes(summary):
    figure = eo.plot_summary(summary.replace(chunks=2)(white((12, 12, 32), cone=True)))
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlabel() and figure.axes[0].get_ylabel() and figure.axes[0].has_data()


def test_frequency_bands_are_redshift_chunks():
    cone, power = white((8, 8, 100), cone=True), ALL[0]
    edges = (cone.redshifts[[9, 39, 89]] + cone.redshifts[[10, 40, 90]]) / 2
    expected = torch.cat(
        [power(cone.section(cut)).values for cut in (slice(10, 40), slice(40, 90))]
    )
    assert torch.equal(power.replace(redshift_edges=edges)(cone).values, expected)
    assert torch.equal(
        power.replace(frequency_edges_mhz=np.sort(1420.405751768 / (1 + edges)))(cone).values,
        expected,
    )
    with pytest.raises(eo.InputError, match="reach past the light cone"):
        power.replace(redshift_edges=[6, 7.2])(cone)
    with pytest.raises(eo.InputError, match="need a light cone"):
        power.replace(chunks=2)(white((8, 8, 8)))


def test_concatenation_hides_the_truth_from_users_summaries():
    values = white((2, 10, 10, 10)).brightness_mk
    cubes = eo.Cube(values, 2.0, 8.0, neutral_fraction=torch.ones_like(values))
    joined = eo.Concatenate(
        ALL[0], lambda cube: [float(cube.brightness_mk.max()), cube.neutral_fraction is None]
    )(cubes)
    assert joined.part.tolist() == [0, 0, 1, 1]
    torch.testing.assert_close(joined.values[:, :2], ALL[0](cubes).values)
    assert joined.values[:, 2:].tolist() == [[float(v.max()), 1.0] for v in values]
