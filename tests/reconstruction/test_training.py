import tomllib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import ROOT, command

import eorml as eo
from eorml.reconstruction import stream
from eorml.training import layers, loop

DOMAIN = eo.Domain(cell_mpc=(2.5, 2.5), telescope={"array": "ska-aa4"})
SMALL = {
    "seed": 3,
    "skies": eo.Skies(cells=16, per_seed=1, examples_per_seed=8),
    "progress": False,
    "device": "cpu",
}
NETWORKS = [{"width": 8, "stages": 2}, {"kind": "paper", "width": 2, "levels": 3}]


@pytest.mark.parametrize("network", NETWORKS, ids=["banded", "paper"])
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


def test_only_isotropic_skies_are_turned_into_the_line_of_sight(rng):
    layered = torch.arange(4.0).expand(4, 4, 4)

    def still_layered(isotropic):
        turned = (stream.symmetry(layered, rng, isotropic=isotropic) for _ in range(30))
        return [bool((box == box[0, 0]).all()) for box in turned]

    assert all(still_layered(False))
    assert not all(still_layered(True))


def test_examples_are_partly_ionised_and_filtered_as_they_say():
    source = stream.Stream(
        eo.Domain(light_cones=False), eo.Skies(cells=24), seed=0, steps=9, batch_size=6
    )
    batch = source.batch(0)
    assert 0.05 < batch.ionised.mean((1, 2, 3)).min() < batch.ionised.mean((1, 2, 3)).max() < 0.95
    filtered = torch.fft.irfftn(
        torch.fft.rfftn(batch.brightness_mk, dim=(1, 2, 3)) * batch.observed.trust, dim=(1, 2, 3)
    )
    torch.testing.assert_close(batch.observed.brightness_mk, filtered, rtol=0, atol=1e-4)


def test_the_periodic_convolution_is_torchs():
    ours, theirs = (
        layers.Convolution(3, 5, 3),
        torch.nn.Conv3d(3, 5, 3, padding=1, padding_mode="circular", bias=False),
    )
    theirs.weight.data = ours.weight.view(5, 3, 3, 3, 3).movedim(-1, 1)
    features = torch.randn(2, 4, 5, 6, 3)
    torch.testing.assert_close(ours(features), theirs(features.movedim(-1, 1)).movedim(1, -1))


def test_the_papers_network_learns_a_box_by_heart():
    from eorml.reconstruction.reconstructor import build

    batch = stream.Stream(eo.Domain(), eo.Skies(cells=16), seed=0, steps=1, batch_size=1).batch(0)
    network = build({"kind": "paper", "width": 4, "levels": 3}, seed=0)
    (optimizer,), before = network.optimizers(5e-3), network.eval().loss(batch).item()
    for _ in range(60):
        optimizer.zero_grad()
        network.train().loss(batch).backward()
        optimizer.step()
    assert network.eval().loss(batch).item() < 0.6 * before
    assert [level[0].out_channels for level in build({"kind": "paper"}, seed=0).down] == [
        16,
        32,
        64,
        128,
        256,
    ]


@pytest.mark.parametrize("name", ["noiseless", "ska-aa4"])
def test_the_network_recipes_run(name, tmp_path):
    tiny = ("--set", "training.steps=2", "--set", "skies={cells=16, per_seed=1}")
    if name == "ska-aa4":
        tiny += ("--set", "start=ska-aa4", "--set", "seed=0", "--set", "skies.cells=[16, 20]")
    recipe = ROOT / f"pipelines/networks/{name}.toml"
    done = command("train", recipe, "--out", tmp_path / "net.h5", *tiny)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.h5"]
    assert eo.Reconstructor.load(tmp_path / "net.h5").training[-1]["step"] == 2


@pytest.mark.parametrize("name", ["noiseless", "ska-aa4"])
def test_the_shipped_weights_are_those_of_their_recipe(name):
    tables = tomllib.loads((ROOT / f"pipelines/networks/{name}.toml").read_text())
    shipped = eo.Reconstructor.pretrained(name)
    assert (ROOT / f"eorml/reconstruction/weights/{name}.h5").stat().st_size < 8e6
    assert eo.Domain(**tables["domain"]) == shipped.domain
    for stage, run in zip(
        [f"{name}-first", name][-len(shipped.training) :], shipped.training, strict=True
    ):
        tables = tomllib.loads((ROOT / f"pipelines/networks/{stage}.toml").read_text())
        assert tables.get("network", {}).items() <= shipped.architecture.items()
        assert tables["training"].items() <= run["schedule"].items()
        assert (tables["seed"], eo.Skies(**tables.get("skies", {}))) == (
            run["seed"],
            eo.Skies(**run["skies"]),
        )
