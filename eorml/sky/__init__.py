"""Simulators of the clean sky."""
