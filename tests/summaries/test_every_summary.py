"""What holds for all summaries."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import white
from torch.overrides import TorchFunctionMode

import eorml as eo
from eorml.pipeline.parts import SUMMARIES
from eorml.plumbing.identity import describe
from eorml.report.plots import slices
from eorml.summaries.kinds import is_described_by, rebuilt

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
# With other sides, members are aligned differently in memory, which can change the last digit.
SIDE = st.sampled_from([12, 16, 20])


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
@given(st.tuples(SIDE, SIDE, st.integers(10, 20)), st.integers(2, 5), st.booleans())
def test_a_member_does_not_depend_on_its_batch(summary, shape, batch, cone):
    cubes = white((batch, *shape), cone=cone)
    assert torch.equal(summary(cubes).values[-1], summary(cubes[batch - 1]).values)


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, values=(), named=None):
        self.count += 1
        return function(*values, **(named or {}))


@each
def test_calls_on_a_gpu_do_not_grow_with_the_batch(gpu, summary):
    def calls(batch):
        cubes = eo.Wedge(angle_deg=10)(white((batch, 12, 12, 24), cone=True)).to("cuda")
        with Calls() as counted:
            summary.replace(chunks=2)(cubes)
        return counted.count

    calls(1)  # Plans are made once.
    assert calls(40) == calls(30)


@each
def test_cosmic_dawn_in_absorption(summary):
    values = white((12, 12, 1750)).brightness_mk
    cone = eo.Cube((-150 + 100 * values).clamp(max=0), 2.0, eo.slice_redshifts(5.0, 1750, 2.0))
    measurement = summary.replace(redshift_edges=[5, 8, 14, 26])(cone)
    assert measurement.values.isfinite().all() and measurement.values.count_nonzero() > 2


MANY = np.linspace(0.01, 1.5, 10_001)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (eo.PowerSpectrum2D, {"k_perp_edges": MANY, "k_par_edges": MANY}),
        (eo.PowerSpectrum1D, {"k_edges": MANY}),
        (eo.PowerSpectrum1D, {"k_edges": MANY[::10]}),
        (eo.CrossPower, {"k_edges": MANY}),
        (eo.Bispectrum, {"k_edges": MANY}),
        (eo.Bispectrum, {"k_edges": MANY[::100], "triangles": "all"}),
        (eo.MinkowskiFunctionals, {"thresholds": MANY}),
        (eo.BubbleSizes, {"edges_mpc": MANY}),
        (eo.Moments, {"smoothing_mpc": MANY}),
        (eo.Moments, {"chunks": 10**12}),
        (eo.WaveletScattering, {"scales_mpc": 2 + MANY}),
        (eo.WaveletScattering, {"scales_mpc": [2], "power": 1e3}),
        (eo.Maps, {"shape": (10**4,) * 3}),
    ],
)
def test_absurd_sizes_get_a_short_refusal(kind, settings):
    with pytest.raises(eo.InputError) as refusal:
        kind(**settings)(white((10, 10, 10), cone=True))
    assert len(str(refusal.value)) < 300


@each
def test_it_is_rebuilt_from_its_description_unless_its_numbers_have_changed(summary):
    assert rebuilt(describe(summary)) == summary and is_described_by(summary, describe(summary))
    assert rebuilt(describe(summary) | {"version": 99}) is None
    assert not is_described_by(summary.replace(chunks=2), describe(summary))


def test_the_first_bubble_sizes_are_rebuilt_with_their_old_numbers():
    stored = {"type": "BubbleSizes", "edges_mpc": [1.0, 3.0], "threshold_mk": 0.0}
    joined = rebuilt({"type": "Concatenate", "summaries": [stored]})
    assert joined.summaries == (eo.BubbleSizes(edges_mpc=[1, 3], ionised="dark"),)
    assert is_described_by(joined, {"type": "Concatenate", "summaries": [stored]})
    assert not is_described_by(eo.BubbleSizes(edges_mpc=[1, 3]), stored)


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


def test_plots_of_a_cone_from_the_ionised_sky_to_cosmic_dawn():
    redshifts = eo.slice_redshifts(5.0, 480, 8.0)
    history = torch.from_numpy(np.interp(redshifts, [6, 9, 17, 30], [0, 25, -200, -5]))
    cone = eo.Cube(history * (0.2 * white((8, 8, 480)).brightness_mk).exp(), 8.0, redshifts)
    power = eo.plot_summary(eo.PowerSpectrum1D(k_edges=[0.1, 0.2, 0.4], chunks=12)(cone))
    assert power.axes[0].get_yscale() == "log" and power.axes[1].get_ylabel() == "redshift"
    maps = eo.plot_summary(eo.Maps(shape=(2, 2, 4), chunks=6)(cone))
    for image in (maps.axes[0].images[0], slices({"sky": cone}).axes[1].images[0]):
        assert image.norm(0) == 0.5 and image.norm(25) > 0.8 and image.norm(-150) < 0.25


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
