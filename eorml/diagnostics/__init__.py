"""Checks on a posterior: arrays in, records out."""
