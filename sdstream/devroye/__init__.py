"""The rules of Devroye's "Distribution-free consistency results in discrimination" (1978)."""
