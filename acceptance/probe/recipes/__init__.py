"""One file for each way of starting a training run."""
