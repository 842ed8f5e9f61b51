"""The one training loop, and the layers and scaling that our networks share."""
