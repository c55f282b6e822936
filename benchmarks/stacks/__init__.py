"""Real wheels to train with: released ones, released ones with a fault planted, and small ones of our own."""
