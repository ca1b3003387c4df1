"""A module for each vote."""
