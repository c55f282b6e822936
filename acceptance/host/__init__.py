"""Looking after a GPU host: its state, its health, and its runners."""
