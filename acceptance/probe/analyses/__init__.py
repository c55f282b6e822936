"""What is measured after the final save, when the model may be disturbed."""
