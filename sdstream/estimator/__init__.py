"""What every kind of model shares: the base class, weights, locking and settings."""
