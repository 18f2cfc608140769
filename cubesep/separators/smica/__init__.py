"""Spectral matching (Appendix D)."""
