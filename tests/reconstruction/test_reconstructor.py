"""The shipped network, on skies that it has not seen."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT, white

import eorml as eo

WEDGE, SKA = eo.Wedge(angle_deg=75), eo.Telescope("ska-aa4", hours=1000)
SKY = eo.Simulator(engine="torch", cells=64, box_mpc=128, redshift=7.5, device="cpu")


@pytest.fixture(scope="module")
def network():
    return eo.Reconstructor.pretrained("noiseless")


@pytest.fixture(scope="module")
def clean():
    return eo.Cube.stack([SKY(seed=seed) for seed in range(3)])


def test_it_has_real_skill_on_21cmfast(network):
    clean = eo.Simulator(cells=64, box_mpc=128, redshift=7.5)(seed=11)
    filtered, truth = WEDGE(clean), clean.brightness_mk == 0
    linear = max(
        eo.segmentation(filtered.brightness_mk < cut, truth).mean_iou
        for cut in np.linspace(-1, 1, 9)
    )
    assert eo.segmentation(network.ionised(filtered), truth).mean_iou > max(0.62, linear + 0.15)
    rebuilt = network(filtered)
    assert (rebuilt.brightness_mk - clean.brightness_mk).std() < 0.8 * clean.brightness_mk.std()
    assert (rebuilt.neutral_fraction, rebuilt.filters) == (None, ())


def test_probabilities_beat_the_base_rate_and_are_calibrated(network, clean):
    probability, truth = network.ionised_probability(WEDGE(clean)), clean.brightness_mk == 0
    assert (probability - truth.float()).square().mean() < 0.95 * truth.float().var()
    assert eo.reliability(probability, truth).error < 0.08


def test_with_ska_noise_it_tells_late_from_early_and_beats_the_filtered_map():
    """That is all: within one box, it does not beat knowing the box's ionised share."""
    skies = [SKY({"log10_f_esc10": [-1.25, -1.0, -0.85]}, seed=seed) for seed in (20, 21)]
    clean = eo.Cube.stack(skies)
    observed = eo.ForwardModel(SKY, SKA, WEDGE).observe(clean, seed=0)
    probability = eo.Reconstructor.pretrained("ska-aa4").ionised_probability(observed)
    truth = (clean.brightness_mk == 0).float()
    assert (probability - truth).square().mean() < 0.95 * truth.var()

    def within_boxes(field):
        pairs = torch.stack([field, truth], 2).flatten(3).flatten(0, 1)
        return np.mean([pair.corrcoef()[0, 1] for pair in pairs])

    assert within_boxes(probability) > 2 * within_boxes(-observed.brightness_mk) > 0


def test_the_coarse_network_tells_the_end_of_reionisation_from_its_middle():
    sky = SKY.replace(cells=32, box_mpc=160)
    clean = eo.Cube.stack([sky({"log10_f_esc10": [-1.05, -0.6]}, seed=seed) for seed in (20, 21)])
    observed = eo.ForwardModel(sky, SKA, WEDGE).observe(clean, seed=0)
    rebuilt = eo.Reconstructor.pretrained("ska-aa4-coarse")(observed)
    for cube in (clean, rebuilt):
        middle, end = cube.brightness_mk.mean((2, 3, 4)).T
        assert middle.min() > end.max() + 2


def test_the_truth_is_not_read_and_a_batch_is_its_members(network, clean):
    filtered = WEDGE(clean)
    scrambled = eo.Cube(
        filtered.brightness_mk[1],
        2.0,
        7.5,
        neutral_fraction=torch.rand(64, 64, 64),
        filters=(WEDGE,),
    )
    torch.testing.assert_close(
        network.ionised_probability(scrambled), network.ionised_probability(filtered)[1]
    )


def test_a_box_has_no_seam(network, clean):
    filtered = WEDGE(clean[0])
    shifted = filtered.with_brightness(filtered.brightness_mk.roll((8, 24, 16), (0, 1, 2)))
    expected = network.ionised_probability(filtered).roll((8, 24, 16), (0, 1, 2))
    torch.testing.assert_close(network.ionised_probability(shifted), expected, rtol=0, atol=0.02)


def test_odd_boxes_keep_the_skill_and_the_alignment(network):
    clean = SKY.replace(cells=57, box_mpc=114)(seed=5)
    probability, truth = (
        network.ionised_probability(WEDGE(clean)),
        (clean.brightness_mk == 0).float(),
    )
    errors = {
        (axis, shift): float((probability.roll(shift, axis) - truth).square().mean())
        for axis in range(3)
        for shift in (-2, 0, 2)
    }
    assert min(errors, key=errors.get)[1] == 0
    assert errors[0, 0] < 0.75 * truth.var()
    assert network(WEDGE(white((17, 30, 19)))).brightness_mk.shape == (17, 30, 19)


def test_a_light_cone_has_skill_and_no_seams(network):
    clean = SKY.replace(redshift=None, redshift_range=(6.8, 8.2))(seed=6)
    probability, truth = (
        network.ionised_probability(eo.Wedge()(clean)),
        (clean.brightness_mk == 0).float(),
    )
    assert (probability - truth).square().mean() < 0.8 * truth.var((0, 1)).mean()
    jumps = probability.diff().abs().mean((0, 1))
    joins = torch.arange(1, len(jumps) + 1) % 16 == 0
    assert jumps[joins].mean() < 1.15 * jumps[3::4].mean()


@pytest.mark.parametrize(
    ("name", "cube", "message"),
    [
        ("noiseless", white((16, 16, 16)), "declare yours"),
        (
            "noiseless",
            WEDGE(white((16, 16, 16), 3.0)),
            "cell_mpc from 1.5 to 2.5, and these data have 3",
        ),
        ("noiseless", WEDGE(eo.Cube(torch.ones(16, 16, 16), 2.0, 12.0)), "redshift from 6 to 10"),
        ("noiseless", eo.Wedge(angle_deg=60)(white((16, 16, 16))), "angle_deg from 70 to 76"),
        ("noiseless", eo.Wedge(buffer_k=0.1)(white((16, 16, 16))), "without buffer_k"),
        (
            "noiseless",
            WEDGE(SKA(white((16, 16, 16)), seed=0)),
            "no telescope, and these data have 'ska-aa4'",
        ),
        ("ska-aa4", WEDGE(white((16, 16, 16))), "the telescope 'ska-aa4'"),
        (
            "ska-aa4",
            WEDGE(SKA.replace(hours=100)(white((16, 16, 16)), seed=0)),
            "hours from 900 to 1200",
        ),
        (
            "ska-aa4",
            WEDGE(SKA.replace(weighting="natural")(white((16, 16, 16)), seed=0)),
            "weighting",
        ),
    ],
)
def test_other_data_are_refused_by_name(network, name, cube, message):
    if name == "ska-aa4":
        network = replace(network, domain=eo.Domain(telescope={"array": name}))
    with pytest.raises(eo.InputError, match=message):
        network(cube)


def test_its_own_training_skies_are_refused(network):
    with pytest.raises(eo.InputError, match="share their seed with the network's training"):
        eo.ForwardModel(SKY, WEDGE, network)(seed=int(network.training_seeds[5]))


def test_it_is_a_step_in_a_recipe(tmp_path, pool):
    small = ("campaign.size=12", "calibration.size=2", "sky.cells=24", "sky.box_mpc=48")
    results = eo.run(
        ROOT / "pipelines/reconstructed.toml",
        tmp_path,
        overrides=small,
        workers=pool,
        progress=False,
    )
    assert (
        results["settings"]["steps"]["1"]
        == eo.Reconstructor.pretrained("noiseless", mirrors=1).describe()
    )
    assert results["simulations"]["training"]["succeeded"] == 12
