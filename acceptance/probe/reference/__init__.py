"""The reference model, built from its files, in a process that has not imported the trainer."""
