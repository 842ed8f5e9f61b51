import tomllib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ROOT, command

import eorml as eo
from eorml.reconstruction import examples, modes, skies, stream
from eorml.reconstruction.reconstructor import WEIGHTS, build
from eorml.training import layers, loop
from eorml.training.muon import Muon

CPU = torch.device("cpu")
DOMAIN = eo.Domain(cell_mpc=(2.5, 2.5), telescope={"array": "ska-aa4"})
ANY = eo.Domain(cell_mpc=(1.3, 6.5), redshift=(5, 25), any_instrument=True, samples=True)
SMALL = {
    "seed": 3,
    "skies": eo.Skies(cells=16, per_seed=1, examples_per_seed=8),
    "progress": False,
    "device": "cpu",
}
NETWORKS = [{"width": 8, "stages": 2}, {"kind": "paper", "width": 2, "levels": 3}]


@pytest.mark.parametrize("network", NETWORKS, ids=["unrolled", "paper"])
def test_a_resumed_run_ends_with_the_same_weights(network, tmp_path, monkeypatch):
    settings = SMALL | {"network": network, "steps": 6, "validate_every": 2}
    unbroken, batch = eo.train_reconstructor(DOMAIN, **settings), stream.Stream.batch

    def interrupted(self, step):
        if step == 5:
            raise KeyboardInterrupt
        return batch(self, step)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(stream.Stream, "batch", interrupted)
        eo.train_reconstructor(DOMAIN, checkpoint=tmp_path / "state.h5", **settings)
    steps = []
    monkeypatch.setattr(
        stream.Stream, "batch", lambda self, step: steps.append(step) or batch(self, step)
    )
    resumed = eo.train_reconstructor(DOMAIN, checkpoint=tmp_path / "state.h5", **settings)
    assert steps == [4, 5]
    assert resumed.training[0]["validation"] == unbroken.training[0]["validation"]
    assert resumed.describe() == unbroken.describe()
    assert resumed.training_seeds.tolist() == unbroken.training_seeds.tolist()
    with pytest.raises(eo.InputError, match=r"another training run:\n.*steps: stored 6, now 9"):
        eo.train_reconstructor(DOMAIN, checkpoint=tmp_path / "state.h5", **settings | {"steps": 9})


class Level(loop.Network):
    """One number, which descends towards each batch's."""

    learning_rate = 0.1

    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return (self.value - batch).abs()

    def optimizers(self, learning_rate):
        return [torch.optim.SGD(self.parameters(), learning_rate)]

    def rate(self, step, steps):
        return 1.0


@dataclass
class Targets:
    training: float = 5.0
    training_seeds: tuple = (1, 2)
    validation_seeds: tuple = (3,)

    def batch(self, step):
        return torch.tensor(self.training)

    def validation(self):
        return [torch.tensor(1.0)]


def test_it_stops_early_with_the_best_weights():
    network, schedule = Level(), loop.Schedule(steps=100, validate_every=1, patience=3)
    assert loop.train(network, Targets(), schedule, seed=0, progress=False).step == 13
    assert network.value.item() == pytest.approx(1.0, abs=1e-4)


def test_shared_seeds_and_lost_losses_are_refused():
    schedule = loop.Schedule(steps=1)
    with pytest.raises(eo.InputError, match=r"1 seeds .* in both training and validation"):
        loop.train(Level(), Targets(validation_seeds=(2, 3)), schedule, seed=0)
    with pytest.raises(eo.EormlError, match="the loss is nan"):
        loop.train(Level(), Targets(training=np.nan), schedule, seed=0, progress=False)


def test_a_limit_in_seconds_ends_the_run_and_its_learning_rate(monkeypatch):
    ticks, shares = iter(range(1000)), []
    monkeypatch.setattr(loop.time, "perf_counter", lambda: next(ticks))
    network = Level()
    network.rate = lambda step, steps: shares.append(step / steps) or 1.0
    history = loop.train(network, Targets(), loop.Schedule(steps=99, seconds=5), seed=0)
    assert (history.step, shares) == (5, [0, 0.2, 0.4, 0.6, 0.8])


def test_muon_is_torchs():
    start, gradients = torch.randn(3, 12, 20), torch.randn(3, 3, 12, 20)
    ours, theirs = ([one.clone().requires_grad_() for one in start] for _ in range(2))
    optimizers = [
        (ours, Muon(ours, torch.tensor(0.1), weight_decay=0.04)),
        (theirs, torch.optim.Muon(theirs, 0.1, 0.04, adjust_lr_fn="match_rms_adamw")),
    ]
    for each in gradients:
        for matrices, optimizer in optimizers:
            for matrix, gradient in zip(matrices, each, strict=True):
                matrix.grad = gradient.clone()
            optimizer.step()
    moved = torch.stack(theirs) - start
    assert (torch.stack(ours) - start - moved).norm() < 0.03 * moved.norm()  # Theirs is bfloat16.


def test_only_isotropic_skies_are_turned_into_the_line_of_sight(rng):
    layered = torch.arange(4.0).expand(1, 4, 4, 4)

    def turned(light_cones, velocities):
        plan = skies.Plan([0], 4, light_cones, False, velocities)
        return [stream.symmetry([layered], plan, rng)[0] for _ in range(30)]

    assert all(torch.equal(box, layered) for box in turned(True, False))
    assert all((box == box[0, 0, 0]).all() for box in turned(False, True))
    assert not all((box == box[0, 0, 0]).all() for box in turned(False, False))


def test_examples_are_partly_ionised_and_as_noisy_as_they_say():
    source = stream.Stream(
        ANY.replace(light_cones=False), eo.Skies(cells=20), seed=0, batch_size=64, device=CPU
    )
    batch = source.batch(0)
    shares = batch.ionised.float().mean((1, 2, 3))
    assert 0.05 < shares.quantile(0.25) < 0.5 < shares.quantile(0.75) < 0.95
    errors = modes.squared(batch.modes - modes.transform(batch.brightness)) * batch.precision
    measured = (batch.precision > 1e-9) & (batch.precision < 1e7)
    assert errors[measured].mean() == pytest.approx(1, abs=0.03)
    assert (batch.precision == 0).float().mean() > 0.3


def test_a_domains_telescope_sets_the_noise():
    domain = DOMAIN.replace(hours=(500, 500), redshift=(8, 8), angle_deg=(40, 40))
    group = skies.simulate(skies.Plan([1], 16, False, False, False), domain, eo.Skies(), "cpu")
    precision = examples.observe(group, domain, light_cones=False).precision[0]
    telescope, wedge = eo.Telescope("ska-aa4", hours=500), eo.Wedge(angle_deg=40)
    geometry = eo.Cube(group.brightness_mk, 2.5, 8.0, filters=(telescope, wedge)).geometry
    expected = 20**2 * 2.5**3 / telescope.noise_power(geometry)[..., :1]
    torch.testing.assert_close(
        precision, expected.where(geometry.kept_modes(), 0), rtol=1e-3, atol=0
    )


def test_gas_in_absorption_is_not_labelled_ionised():
    cold = eo.Skies(log10_l_x=(38, 38), neutral_share=(0.5, 0.5), per_seed=2)
    plan = skies.Plan([1], 16, False, True, False)
    group = skies.simulate(plan, ANY.replace(redshift=(7, 7), cell_mpc=(3, 3)), cold, "cpu")
    assert 0.1 < group.ionised.float().mean() < 0.9
    assert (group.brightness_mk[group.ionised] == 0).all()
    assert group.brightness_mk[~group.ionised].float().median() < -10


def test_workers_make_the_same_skies():
    def batch(workers):
        source = stream.Stream(ANY, SMALL["skies"], seed=0, batch_size=2, device=CPU)
        with source.workers(workers):
            return source.batch(8)

    for alone, helped in zip(batch(0), batch(1), strict=True):
        torch.testing.assert_close(alone, helped)


@pytest.mark.parametrize("kind", ["unrolled", "paper"])
def test_training_and_resuming_on_a_gpu(gpu, kind, tmp_path):
    domain = (ANY if kind == "unrolled" else DOMAIN).replace(light_cones=False)
    settings = SMALL | {"network": {"kind": kind, "width": 8, "levels": 2}, "device": "cuda"}
    first, again = (
        eo.train_reconstructor(domain, steps=5, checkpoint=tmp_path / "state.h5", **settings)
        for _ in range(2)
    )
    assert first.describe() == again.describe()
    first.save(tmp_path / "weights.h5")
    assert eo.Reconstructor.load(tmp_path / "weights.h5").describe() == first.describe()


def test_the_periodic_convolution_is_torchs():
    ours, theirs = (
        layers.Convolution(3, 5, 3),
        torch.nn.Conv3d(3, 5, 3, padding=1, padding_mode="circular", bias=False),
    )
    theirs.weight.data = ours.weight.view(5, 3, 3, 3, 3).movedim(-1, 1)
    features = torch.randn(2, 4, 5, 6, 3)
    torch.testing.assert_close(ours(features), theirs(features.movedim(-1, 1)).movedim(1, -1))


@pytest.mark.parametrize(
    "architecture", [{"width": 8, "stages": 2}, {"kind": "paper", "width": 4, "levels": 3}]
)
def test_a_network_learns_a_box_by_heart(architecture):
    domain = eo.Domain(light_cones=False)
    batch = stream.Stream(domain, eo.Skies(cells=16), seed=0, batch_size=1, device=CPU).batch(0)
    network = build(architecture, seed=0)
    optimizers, before = network.optimizers(5e-3), network.eval().loss(batch).item()
    for _ in range(60):
        network.train().zero_grad()
        network.loss(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert network.eval().loss(batch).item() < 0.6 * before


def test_the_papers_network_has_its_filters():
    levels = build({"kind": "paper"}, seed=0).down
    assert [level[0].out_channels for level in levels] == [16, 32, 64, 128, 256]


def test_a_recipe_runs_from_the_command_line(tmp_path):
    tiny = [
        "workers=0",
        "training.steps=2",
        "training.batch_size=1",
        "skies={cells=16, per_seed=1}",
    ]
    options = [part for setting in tiny for part in ("--set", setting)]
    recipe = ROOT / "pipelines/networks/noiseless.toml"
    done = command("train", recipe, "--out", tmp_path / "net.h5", *options)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.h5"]
    trained, start = eo.Reconstructor.load(tmp_path / "net.h5"), eo.Reconstructor.pretrained()
    assert [run["step"] for run in trained.training] == [start.training[0]["step"], 2]
    assert torch.isin(start.training_seeds, trained.training_seeds).all()


def test_settings_of_the_first_release_train_its_successor():
    network = {"kind": "banded", "width": 8, "stages": 2, "levels": 2, "blocks": 1}

    def negated(brightness, ionised, rng):
        return -brightness, ionised

    trained = eo.train_reconstructor(DOMAIN, network=network, steps=1, transform=negated, **SMALL)
    assert trained.architecture == network | {"kind": "unrolled"}


@pytest.mark.parametrize("name", ["general", "small", "noiseless"])
def test_the_shipped_weights_are_those_of_their_recipe(name):
    tables = tomllib.loads((ROOT / f"pipelines/networks/{name}.toml").read_text())
    shipped = eo.Reconstructor.pretrained(name)
    *earlier, run = shipped.training
    assert eo.Domain(**tables["domain"]) == shipped.domain
    assert tables.get("network", {}).items() <= shipped.architecture.items()
    assert tables["training"].items() <= run["schedule"].items()
    assert (tables["seed"], eo.Skies(**tables["skies"])) == (run["seed"], eo.Skies(**run["skies"]))
    start = eo.Reconstructor.pretrained(tables["start"]).training if "start" in tables else []
    assert earlier == start


def test_the_shipped_weights_are_under_30_mb():
    assert sum(path.stat().st_size for path in WEIGHTS.iterdir()) < 30e6
