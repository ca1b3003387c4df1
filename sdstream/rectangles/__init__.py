"""What `SDClassifier` and Kleinberg's rule share: bins, the index, growth and the ring."""
