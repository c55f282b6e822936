"""What watches training while it runs. Nothing here changes a tensor."""
