"""How many random one-line edits of real trainers the gate stops."""
