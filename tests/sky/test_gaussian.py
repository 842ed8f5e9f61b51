import numpy as np
import pytest
import torch
from scipy import stats
from support import full_k

import eorml as eo


def test_it_has_the_stated_spectrum():
    sky = eo.GaussianSky(cells=24, box_mpc=96)
    cubes = eo.Cube.stack([sky({"log10_amplitude": 1.5, "slope": 3.0}, seed=s) for s in range(30)])
    power = eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.5, 0.75])(cubes)
    np.testing.assert_allclose(power.values.mean(0), 10**1.5 * (power.k / 0.3) ** 3, rtol=0.05)


@pytest.mark.parametrize("cells", [4, 5])
def test_the_likelihood_is_the_multivariate_normal_of_the_voxels(cells):
    sky = eo.GaussianSky(cells=cells, box_mpc=20)
    cube = sky(seed=1)
    k = np.sqrt(sum(axis**2 for axis in full_k((cells,) * 3, 20 / cells)))
    k[0, 0, 0] = 1
    voxel = np.indices((cells,) * 3).reshape(3, -1)

    def exact(log10_amplitude, slope):
        power = 10**log10_amplitude * (k / 0.3) ** slope * 2 * np.pi**2 / k**3
        power[0, 0, 0] = 1  # The mean is zero, so any constant variance serves.
        correlation = np.fft.ifftn(power).real / (20 / cells) ** 3
        covariance = correlation[tuple(voxel[:, :, None] - voxel[:, None])]
        return stats.multivariate_normal(cov=covariance).logpdf(
            cube.brightness_mk.flatten().double()
        )

    ours = sky.log_likelihood(
        cube, {"log10_amplitude": torch.tensor([1.0, 1.25]), "slope": [1.0, 0.5]}
    )
    assert float(ours[0] - ours[1]) == pytest.approx(exact(1.0, 1.0) - exact(1.25, 0.5), abs=1e-3)
