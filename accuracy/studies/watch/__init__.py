"""Watching a real training loop for values and updates that their format cannot hold."""
