"""Explanations, and the wording of rules."""
