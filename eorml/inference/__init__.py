"""Posteriors from simulated parameters and summaries."""
