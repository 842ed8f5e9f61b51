"""Reading users' cubes, spectra and simulations, and writing cubes."""
