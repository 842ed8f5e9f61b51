"""What stands between the sky and the data: foregrounds, a telescope and the wedge."""
