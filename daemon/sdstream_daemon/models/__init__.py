"""The served models: their registry, their recovery and their replicas."""
