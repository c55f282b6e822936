"""Finds the data's rows in what the model was given. `identifying.identify_rows` is the way in."""
