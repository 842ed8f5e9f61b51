"""Cosmic dawn: spin temperature, X-rays and recombinations, integrated over redshift."""
