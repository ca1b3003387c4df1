"""What is wrong with a served model now, mostly without waiting for labels."""
