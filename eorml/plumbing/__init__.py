"""What every layer needs and no cosmologist asks about: errors, files, seeds and settings."""
