"""Predictions that wait for a label, and when a label is learned."""
