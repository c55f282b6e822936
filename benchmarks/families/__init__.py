"""Every causal family of the pinned transformers, on a healthy stack."""
