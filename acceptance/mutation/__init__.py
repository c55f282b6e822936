"""`mutate`: measures how many random edits of the candidates the cases stop."""
