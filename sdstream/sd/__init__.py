"""`SDClassifier`: the estimator, its background job, its votes and their mix."""
