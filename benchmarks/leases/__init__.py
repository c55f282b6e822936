"""Many processes compete for scripted GPUs."""
