"""What the probe costs: memory beside a growing frozen model, and evidence for a huge adapter."""
