import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT, full_k, gaussian_information, white

import eorml as eo
from eorml.compression import batches, imnn

STORED = ROOT / "tests/stored/fisher-1"
SKY = eo.GaussianSky(cells=6, box_mpc=48, pivot_k=0.45)
K = np.linalg.norm(full_k((6, 6, 6), 8.0), axis=0)
STEPS = np.array([0.02, 0.1])


def fields(noise, amplitude, slope):
    """Gaussian fields with the spectrum of `SKY`, up to a constant."""
    power = 10**amplitude * (np.maximum(K, 1e-3) / SKY.pivot_k) ** (slope - 3) * (K > 0)
    return np.fft.ifftn(np.fft.fftn(noise, axes=(-3, -2, -1)) * power**0.5, axes=(-3, -2, -1)).real


def differences(seed, skies, pairs):
    noise = np.random.default_rng(seed).standard_normal((skies + pairs, 6, 6, 6))
    plus, minus = (
        np.stack([fields(noise[skies:], *(1 + sign * step)) for step in np.diag(STEPS)])
        for sign in (1, -1)
    )
    return eo.Differences(fields(noise[:skies], 1, 1), plus, minus, STEPS)


def mapped(data, summary):
    return replace(data, **{n: summary(getattr(data, n)) for n in ("fiducial", "plus", "minus")})


def band_powers(edges):
    bands = np.stack([(low < K) & (high >= K) for low, high in edges], -1).reshape(216, -1)
    return lambda x: (
        (np.abs(np.fft.fftn(x, axes=(-3, -2, -1))) ** 2).reshape(*x.shape[:-3], -1) @ bands
    )


@pytest.fixture(scope="module")
def unseen():
    return differences(2, 10_000, 1000)


def test_the_imnn_finds_nine_tenths_of_a_gaussian_fields_information(unseen):
    training = differences(0, 20_000, 6000)
    network = eo.train_imnn(training, seed=0, progress=False)
    found = eo.fisher(network.applied_to(unseen))
    shares = np.linalg.inv(gaussian_information(SKY)).diagonal() / found.errors.numpy() ** 2
    assert (shares > 0.9).all()
    assert (shares < 1.05).all()
    np.testing.assert_allclose(network.compress(unseen.fiducial).T.cov(), np.eye(2), atol=0.25)
    with pytest.raises(eo.InputError, match="trained on these simulations"):
        network.applied_to(training)


def test_moped_keeps_the_information_and_estimates_theta(unseen):
    bands = band_powers([(0, 0.2), (0.2, 0.35), (0.35, 0.5), (0.5, 1)])
    compressor, test = eo.moped(mapped(differences(0, 1000, 200), bands)), mapped(unseen, bands)
    compressed = compressor.applied_to(test)
    assert eo.fisher(compressed).log_det == pytest.approx(eo.fisher(test).log_det, abs=0.02)
    response = (compressed.plus - compressed.minus).mean(1).numpy() / (2 * STEPS[:, None])
    np.testing.assert_allclose(response.diagonal(), 1, atol=0.05)


def test_the_hybrid_learns_what_the_given_summary_lacks(rng):
    def simulations(seed):
        """Two equally good measurements of one parameter."""
        noise = np.random.default_rng(seed).standard_normal((2000, 2))
        return eo.Differences(noise, noise[None, :200] + 0.1, noise[None, :200] - 0.1, [0.1])

    training, test = simulations(0), simulations(1)
    given = mapped(training, lambda x: x[..., :1])
    hybrid = eo.train_imnn(training, adds_to=given, seed=0, steps=150, progress=False)
    joined = mapped(test, lambda x: np.concatenate([x[..., :1], hybrid.compress(x)], -1))
    assert eo.fisher(joined).matrix.item() == pytest.approx(2, rel=0.1)


def test_the_imnn_invents_no_information_from_the_size_of_its_steps():
    def simulations(seed, step):
        """One measurement of unit error, so that F = 1."""
        noise = np.random.default_rng(seed).standard_normal((6000, 1))
        return eo.Differences(
            noise[:4000], noise[None, 4000:] + step, noise[None, 4000:] - step, [step]
        )

    short = {"seed": 0, "steps": 300, "progress": False}
    network = eo.train_imnn(simulations(0, 1.4), **short)
    assert eo.fisher(network.applied_to(simulations(1, 1.4))).matrix == pytest.approx(1, abs=0.15)
    with pytest.raises(eo.InputError, match=r"invent information; .* parameter 0 = 0\.[1-5]"):
        eo.train_imnn(simulations(0, 3), **short)


def test_default_steps_are_shortened_until_an_imnn_can_train_on_them(pool, tmp_path):
    def sky(parameters, seed):
        """Its mean measures ln a to 0.01, where the usual step is 0.44."""
        white = np.random.default_rng(seed).standard_normal((2, 2, 2))
        return eo.Cube(0.01 * 8**0.5 * white + np.log(parameters["a"]), 2.0, 8.0)

    prior, summary = eo.Prior(a={"log_uniform": [0.01, 100]}), eo.Maps(shape=(1, 1, 1))
    settings = {"at": {"a": 0.02}, "skies": 150, "pairs": 20, "workers": pool, "progress": False}
    settings |= {"training": {"steps": 50, "width": 8}, "seed": 0}
    mean = lambda cube: summary(cube).values  # noqa: E731
    network = imnn.simulate_and_train_imnn(tmp_path, sky, mean, prior, **settings)
    noise = 0.01 * np.random.default_rng(0).standard_normal((2000, 1)) + np.log(0.02)
    test = eo.Differences(noise, noise[None] + 0.003, noise[None] - 0.003, [0.003])
    assert eo.fisher(network.applied_to(test)).errors.item() == pytest.approx(0.01, rel=0.1)
    assert not list(tmp_path.glob("*.checkpoint.h5"))
    with pytest.raises(eo.InputError, match="would invent information"):
        imnn.simulate_and_train_imnn(tmp_path, sky, mean, prior, steps={"a": 0.005}, **settings)


def test_tables_too_large_to_hold_give_the_same_network(monkeypatch):
    data = differences(0, 100, 20)
    held = eo.train_imnn(data, seed=0, steps=3, progress=False)
    monkeypatch.setattr(batches, "NUMBERS_HELD", 0)
    read = eo.train_imnn(data, seed=0, steps=3, progress=False)
    assert torch.equal(held.compress(data.fiducial), read.compress(data.fiducial))
    with pytest.raises(eo.InputError, match="width: input should be less than or equal to 2048"):
        eo.train_imnn(data, seed=0, width=100_000)


def test_a_compressor_of_the_first_release_still_gets_the_spectra_that_it_learned():
    cone = eo.Wedge(angle_deg=30)(white((8, 8, 32), 5.0, cone=True))
    compressor = eo.Compressor.load(STORED / "moped.h5")
    expected = json.loads((STORED / "expected.json").read_text())["compressed"]
    np.testing.assert_allclose(compressor(cone).values, expected, rtol=1e-4)
    assert not np.allclose(compressor.compress(compressor.summary(cone).values), expected, 0.01)


def test_recomputing_in_chunks_gives_the_same_network(monkeypatch):
    data = differences(0, 100, 20)
    whole = eo.train_imnn(data, seed=0, steps=3, progress=False)
    monkeypatch.setattr(imnn, "NUMBERS_KEPT", 0)
    monkeypatch.setattr(imnn, "slabs", lambda rows, *_: torch.arange(rows).split(30))
    chunked = eo.train_imnn(data, seed=0, steps=3, progress=False)
    outputs = [one.compress(data.fiducial) for one in (whole, chunked)]
    torch.testing.assert_close(*(one - one.mean(0) for one in outputs), rtol=0, atol=1e-3)


@pytest.mark.parametrize("objective", ["regression", "information"])
def test_a_prior_wide_compressor_keeps_what_tells_theta(objective, rng):
    theta = rng.uniform(-1, 1, (3000, 1))
    x = np.exp(theta + rng.standard_normal((3000, 16)) * np.repeat([0.2, 5], 8))
    compressor = eo.train_compressor(
        (theta[:2000], x[:2000]), objective=objective, seed=0, steps=300, progress=False
    )
    outputs = compressor.compress(x[2000:]).numpy()
    basis = np.hstack([outputs**power for power in range(4)])
    residual = theta[2000:] - basis @ np.linalg.lstsq(basis, theta[2000:])[0]
    assert residual.std() < 1.25 * 0.2 / 8**0.5


def test_a_recurrent_compressor_is_a_summary_that_knows_its_limits(pool, tmp_path):
    redshifts = eo.slice_redshifts(7.0, 16, 2.0)

    def sky(parameters, seed):
        noise = np.random.default_rng(seed).standard_normal((4, 4, 16))
        return eo.Cube(noise * np.exp(parameters["a"] * np.linspace(0, 2, 16)), 2.0, redshifts)

    prior, wedge = eo.Prior(a=(-1, 1)), eo.Wedge(angle_deg=10, window_mpc=32)
    model, shared = eo.ForwardModel(sky, wedge), {"seed": 0, "workers": pool, "progress": False}
    maps = eo.Maps(shape=(4, 4, 4), chunks=4)
    training = eo.simulate(tmp_path / "maps", model, prior, summary=maps, size=300, **shared)
    settings = {"steps": 80, "batch_size": 32, "progress": False}
    eo.train_compressor(training, recurrent=True, seed=0, **settings).save(tmp_path / "net.h5")
    compressor = eo.Compressor.load(tmp_path / "net.h5")
    test = eo.simulate(
        tmp_path / "test", model, prior, summary=compressor, role="calibration", size=40, **shared
    )
    assert np.corrcoef(test.summaries[:, 0], test.parameters[:, 0])[0, 1] > 0.9
    with pytest.raises(eo.InputError, match="share their seed with the compressor's training"):
        eo.simulate(
            tmp_path / "leak", model, prior, summary=eo.Concatenate(compressor), size=5, **shared
        )
    with pytest.raises(eo.InputError, match="went through Wedge, but these data through none"):
        compressor(white((4, 4, 16), cone=True))
    with pytest.raises(eo.InputError, match=r"had 4 × 4 × 16 cells .* have 8 × 8 × 16"):
        compressor(wedge(white((8, 8, 16), cone=True)))


def test_simulations_of_another_kind_are_refused(pool, tmp_path):
    def around(name, sky, summary, seed):
        at, sizes = {"slope": 1.0}, {"skies": 50, "pairs": 15, "workers": pool, "progress": False}
        return eo.simulate_differences(
            tmp_path / name, sky, summary, at=at, steps={"slope": 0.05}, seed=seed, **sizes
        )

    power = eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.6])
    training, test = around("training", SKY, power, 0), around("test", SKY, power, 1).of()
    compressor = eo.moped(training.of())
    assert np.asarray(compressor.applied_to(test).fiducial).shape == (50, 1)
    assert np.asarray(test.plus).shape == (1, 15, 2)
    with pytest.raises(eo.InputError, match="dimensionless: stored true, now false"):
        compressor.applied_to(around("units", SKY, power.replace(dimensionless=False), 1).of())
    with pytest.raises(eo.InputError, match=r"observed\.low"):
        compressor.applied_to(around("grid", SKY.replace(cells=8), power, 1).of())
    with pytest.raises(eo.InputError, match="of the same simulations"):
        eo.train_imnn(training.of(), adds_to=test, seed=0)
    with pytest.raises(eo.InputError, match="must be Differences, not Stencil"):
        eo.moped(training)
    with pytest.raises(eo.InputError, match="one θ"):
        eo.forecast(
            tmp_path,
            SKY,
            power,
            at={"slope": [1, 2]},
            steps={"slope": 0.1},
            skies=9,
            pairs=9,
            seed=0,
        )
