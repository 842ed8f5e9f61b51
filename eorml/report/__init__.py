"""Plots and the HTML page. Nothing here computes a result."""
