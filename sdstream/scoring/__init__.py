"""How good a model's answers were."""
