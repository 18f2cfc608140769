"""Component separation methods."""
