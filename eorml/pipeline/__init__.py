"""A recipe, and the stages that turn it into results."""
