"""Recovering the sky, and its ionised regions, from filtered and noisy data."""
