"""The shipped networks, on skies that they have not seen."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ROOT, white

import eorml as eo
from eorml import fourier
from eorml.pipeline.reconstruct import reconstruct

HORIZON, MILD = eo.Wedge(angle_deg=75), eo.Wedge(angle_deg=30)
SKA = eo.Telescope("ska-aa4", hours=1000)
SKY = eo.Simulator(engine="torch", cells=48, box_mpc=96, redshift=7.5, device="cpu")
COARSE_CONE = SKY.replace(cells=24, box_mpc=120, redshift=None, redshift_range=(6.4, 8.8))


@pytest.fixture(scope="module")
def network():
    return eo.Reconstructor.pretrained()


@pytest.fixture(scope="module")
def clean():
    return eo.Cube.stack([SKY(seed=seed) for seed in range(3)])


@pytest.fixture(scope="module")
def cone():
    return COARSE_CONE(seed=6)


def ionised(cube):
    return cube.neutral_fraction == 0


def brier(probability, cube):
    """The squared error over that of knowing each slice's ionised share."""
    truth = ionised(cube).float()
    return float((probability - truth).square().mean() / truth.var((-3, -2)).mean())


@pytest.mark.parametrize("name", ["general", "noiseless"])
def test_it_has_real_skill_on_21cmfast(name):
    clean = eo.Simulator(cells=48, box_mpc=72, redshift=7.5)(seed=11)
    network, filtered = eo.Reconstructor.pretrained(name), HORIZON(clean)
    linear = max(
        eo.segmentation(filtered.brightness_mk < cut, ionised(clean)).mean_iou
        for cut in np.linspace(-1, 1, 9)
    )
    rebuilt, probability = network.reconstruct(filtered)
    assert eo.segmentation(probability > 0.5, ionised(clean)).mean_iou > max(0.7, linear + 0.2)
    assert (rebuilt.brightness_mk - clean.brightness_mk).std() < 0.75 * clean.brightness_mk.std()
    assert (rebuilt.neutral_fraction, rebuilt.filters) == (None, ())


def test_it_is_calibrated_and_knows_its_own_skill(network, clean):
    scores = []
    for steps in ((HORIZON,), (SKA, MILD), (SKA.replace(hours=200), HORIZON)):
        rebuilt, probability = network.reconstruct(
            eo.ForwardModel(SKY, *steps).observe(clean, seed=0)
        )
        scores.append(eo.segmentation(probability > 0.5, ionised(clean)).mean_iou)
        expected = rebuilt.observables["expected_iou"].values.mean()
        assert expected == pytest.approx(scores[-1], abs=0.06)
        assert eo.reliability(probability, ionised(clean)).error < 0.08
    assert scores[0] > scores[1] > scores[2] + 0.15
    assert (expected - rebuilt.observables["chance_iou"].values.mean()).abs() < 0.03


def test_weighting_and_smoothing_lose_nothing(network, clean):
    weighted = SKA.replace(weighting="natural", smoothing_arcmin=2)
    first, second = (
        network.ionised_probability(MILD(one(clean[0], seed=0))) for one in (SKA, weighted)
    )
    assert (first - second).abs().mean() < 0.01 < first.std()


def test_the_history_sets_the_share_that_the_data_lack(network, clean):
    blind = HORIZON(SKA.replace(hours=200)(clean[0], seed=0))
    for neutral in (0.2, 0.7):
        told = network.given(neutral_history={7: neutral, 8: [neutral - 0.02, neutral + 0.02]})
        share = 1 - told.ionised_probability(blind).mean()
        assert neutral < share < neutral + 0.2  # Partly ionised voxels count as neutral.
    assert told.describe() != network.describe()


def test_interference_in_flagged_channels_is_ignored(network, clean):
    data, flagged = MILD(SKA(clean[0], seed=0)), [5, 6, 20, 33]
    spoiled = data.with_brightness(data.brightness_mk.index_fill(-1, torch.tensor(flagged), 1e6))
    probability = network.given(flagged=flagged).ionised_probability(spoiled)
    assert brier(probability, clean[0]) < brier(network.ionised_probability(data), clean[0]) + 0.1


@pytest.mark.parametrize("wedges", [(), (MILD,)])
def test_a_users_own_filter_is_a_mask(network, clean, wedges):
    @dataclass(frozen=True)
    class ShortBaselines:
        def kept_modes(self, geometry):
            return fourier.cylindrical(geometry)[0] < 0.4

    sky, mask = clean[0], ShortBaselines()
    kept = torch.fft.irfftn(torch.fft.rfftn(sky.brightness_mk) * mask.kept_modes(sky.geometry))
    data = eo.ForwardModel(SKY, *wedges).observe(sky.with_brightness(kept, mask), seed=0)
    rebuilt, probability = network.reconstruct(data)
    assert brier(probability, sky) < 0.5
    assert (rebuilt.brightness_mk - sky.brightness_mk).mean().abs() < 2


def test_absorption_is_not_taken_for_ionised_gas(network):
    sky = SKY.replace(template="Park19", cells=32, box_mpc=96, fixed={"R_BUBBLE_MAX": 30})
    clean = sky({"log10_l_x": 38.0}, seed=2)
    rebuilt, probability = network.reconstruct(MILD(SKA(clean, seed=0)))
    assert clean.brightness_mk.mean() < -30
    assert rebuilt.brightness_mk.mean() == pytest.approx(float(clean.brightness_mk.mean()), rel=0.3)
    assert brier(probability, clean) < 0.5


def test_the_truth_is_not_read_and_a_batch_is_its_members(network, clean):
    filtered = HORIZON(clean)
    scrambled = eo.Cube(
        filtered.brightness_mk[1],
        2.0,
        7.5,
        neutral_fraction=torch.rand(48, 48, 48),
        filters=(HORIZON,),
    )
    alone, together = network(scrambled), network.batch(filtered, [0, 1, 2])
    torch.testing.assert_close(alone.brightness_mk, together.brightness_mk[1], rtol=0, atol=0.01)


def test_a_box_has_no_seam(network, clean):
    filtered, shift = HORIZON(clean[0]), (16, 32, 16)
    shifted = filtered.with_brightness(filtered.brightness_mk.roll(shift, (0, 1, 2)))
    expected = network.ionised_probability(filtered).roll(shift, (0, 1, 2))
    assert (network.ionised_probability(shifted) - expected).abs().mean() < 0.01


def test_odd_boxes_and_mirror_images_keep_the_skill_and_the_alignment():
    network = eo.Reconstructor.pretrained(mirrors=8)
    clean = SKY.replace(cells=33, box_mpc=66)(seed=5)
    probability = network.ionised_probability(HORIZON(clean))
    errors = {
        (axis, shift): brier(probability.roll(shift, axis), clean)
        for axis in range(3)
        for shift in (-2, 0, 2)
    }
    assert min(errors, key=errors.get)[1] == 0
    assert errors[0, 0] < 0.75
    assert network(HORIZON(white((17, 30, 19)))).brightness_mk.shape == (17, 30, 19)


@pytest.mark.parametrize("name", ["general", "small"])
def test_a_light_cone_has_skill_and_follows_the_history(name, cone):
    rebuilt, probability = eo.Reconstructor.pretrained(name).reconstruct(MILD(SKA(cone, seed=0)))
    assert brier(probability, cone) < 0.85
    thirds = [
        torch.tensor([part.mean() for part in one.brightness_mk.chunk(3, -1)])
        for one in (rebuilt, cone)
    ]
    torch.testing.assert_close(*thirds, rtol=0, atol=4)


def test_samples_are_skies_that_agree_with_the_data(network):
    clean = SKY.replace(cells=32, box_mpc=64)(seed=1)
    data = HORIZON(clean)
    drawn = network.sample(data, n=3, seed=0)
    assert (drawn.batch_shape, drawn.filters, drawn.neutral_fraction) == ((3,), (), None)
    assert (
        HORIZON(drawn).brightness_mk - data.brightness_mk
    ).std() < 0.1 * data.brightness_mk.std()
    power = eo.PowerSpectrum1D(k_edges=[0.3, 0.6, 1.0, 1.5])
    # One small box scatters. The study says how close the samples come.
    torch.testing.assert_close(power(drawn).values.mean(0), power(clean).values, rtol=0.45, atol=0)
    share = (drawn.brightness_mk == 0).float().mean()
    assert share == pytest.approx(float(ionised(clean).float().mean()), abs=0.12)
    assert drawn.brightness_mk.std(0).mean() > 2
    again = network.sample(data, n=1, seed=0)
    assert (again.brightness_mk[0] - drawn.brightness_mk[0]).abs().mean() < 0.05


def test_a_sample_of_a_light_cone_has_no_seams(network, cone):
    (sky,) = network.sample(MILD(SKA(cone, seed=0)), n=1, seed=0).brightness_mk
    jumps = sky.diff().square().mean((0, 1))
    neighbours = jumps.unfold(0, 9, 1).median(1).values
    assert (jumps[4:-4] / neighbours)[20:].max() < 1.6


def test_on_a_gpu(gpu, network, cone):
    data = MILD(SKA.replace(weighting="natural")(cone.section(slice(50)), seed=0))
    told = network.given(flagged=[7], noise_power=100.0, neutral_history={6: 0.1, 9: 0.8})
    cpu, there = (told.ionised_probability(data.to(device)) for device in ("cpu", "cuda"))
    assert there.is_cuda and cpu.std() > 0.01
    assert (there.cpu() - cpu).abs().mean() < 0.005
    assert network.sample(HORIZON(white((16, 16, 16))).to("cuda"), 1, 0).brightness_mk.is_cuda
    network.network.cpu()


def test_retired_names_give_their_successors():
    for old, new in (("ska-aa4", "general"), ("ska-aa4-coarse", "small")):
        assert (
            eo.Reconstructor.pretrained(old).describe()
            == eo.Reconstructor.pretrained(new).describe()
        )


BLANK = white((16, 16, 16))


@pytest.mark.parametrize(
    ("name", "cube", "message"),
    [
        ("general", BLANK, "declare yours"),
        ("general", HORIZON(white((16, 16, 16), 7.0)), "from 1.3 to 6.5, and these data have 7"),
        ("general", HORIZON(eo.Cube(BLANK.brightness_mk, 2.0, 30.0)), "redshift from 5 to 25"),
        ("general", HORIZON(white((16, 8, 16))), "16 or more cells"),
        ("general", HORIZON(BLANK.with_brightness(1e4 * BLANK.brightness_mk)), "times as bright"),
        ("general", eo.Cube(torch.zeros(16, 16, 16), 2.0, 8.0, filters=(SKA,)), "flagged or empty"),
        ("small", HORIZON(BLANK), "cell_mpc from 3 to 6.5"),
        ("noiseless", eo.Wedge(angle_deg=60)(BLANK), "angle_deg from 70 to 76"),
        ("noiseless", eo.Wedge(buffer_k=0.1)(BLANK), "without buffer_k"),
        ("noiseless", HORIZON(SKA(BLANK, seed=0)), "no telescope, and these data have 'ska-aa4'"),
    ],
)
def test_other_data_are_refused_by_name(name, cube, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Reconstructor.pretrained(name)(cube)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"flagged": [16]}, "slices are 0 to 15"),
        ({"flagged": np.ones(16, bool)}, "np.flatnonzero"),
        ({"flagged": range(8)}, "limit is 30%"),
        ({"noise_power": np.ones((16, 16))}, r"has shape \(16, 16\)"),
        ({"noise_power": np.nan}, "0 or more"),
        ({"noise_power": np.resize([1, np.inf], (1, 1, 9))}, "several bands of k∥"),
        ({"noise_power": np.inf}, "leave no mode"),
        ({"neutral_history": {6: 0.1, 7: 0.5}}, "must span"),
        ({"neutral_history": {8: 50}}, "between 0 and 1"),
    ],
)
def test_bad_knowledge_is_refused_by_name(network, known, message):
    with pytest.raises(eo.InputError, match=message):
        network.given(**known)(HORIZON(BLANK))


def test_samples_are_refused_by_name(network):
    with pytest.raises(eo.InputError, match="not trained to draw samples"):
        eo.Reconstructor.pretrained("noiseless").sample(HORIZON(BLANK), 1, 0)
    with pytest.raises(eo.InputError, match="n must be from 1 to"):
        network.sample(HORIZON(BLANK), 10**9, 0)


def test_its_own_training_skies_are_refused(network):
    with pytest.raises(eo.InputError, match="share their seed with the network's training"):
        eo.ForwardModel(SKY, HORIZON, network)(seed=int(network.training_seeds[5]))


def test_the_command_writes_maps_and_samples(network, tmp_path):
    shallow, wedge = SKA.replace(hours=200), eo.Wedge(angle_deg=45, buffer_k=0.05)
    data = wedge(shallow(SKY.replace(cells=24, box_mpc=48)(seed=1), seed=0))
    (history := tmp_path / "history.csv").write_text("z,x_HI,error\n7,0.3,0.04\n8,0.6,0.04\n")
    said = reconstruct(data, tmp_path / "map.h5", samples=2, seed=4, neutral_history=history)
    assert "Expect a mean IoU" in said
    told = network.given(neutral_history={7: [0.26, 0.34], 8: [0.56, 0.64]})
    for key, expected in (
        ("ionised_probability", told.ionised_probability(data)),
        ("samples", told.sample(data, 2, seed=4).brightness_mk),
    ):
        stored = eo.read(tmp_path / "map.h5", key=key).brightness_mk
        assert (stored - expected).abs().mean() < 0.01 * expected.abs().mean()

    claimed = eo.Cube(data.brightness_mk, 2.0, 7.5, filters=(SKA, wedge))
    with pytest.raises(eo.InputError, match=r"have [45]\.\d+ times the stated noise"):
        reconstruct(claimed, tmp_path / "other.h5")


def test_it_is_a_step_in_a_recipe(tmp_path, pool):
    small = ("campaign.size=12", "calibration.size=2", "sky.cells=24", "sky.box_mpc=48")
    recipe = ROOT / "pipelines/reconstructed.toml"
    results = eo.run(recipe, tmp_path, overrides=small, workers=pool, progress=False)
    assert eo.Reconstructor.pretrained().describe() in results["settings"]["steps"].values()
    assert results["simulations"]["training"]["succeeded"] == 12
