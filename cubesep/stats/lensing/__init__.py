"""The lensing potential, and the B modes that it makes."""
