"""The plain model, built from its files a piece at a time, in a process that has not imported the trainer."""
