"""Summaries: a cube in, a flat vector with its bins out."""
