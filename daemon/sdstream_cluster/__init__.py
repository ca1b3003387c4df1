"""sdstream on a Ray cluster: training in shards, and daemons that Ray keeps running.

This is the only package that imports Ray, which comes with the `ray` extra.
"""
