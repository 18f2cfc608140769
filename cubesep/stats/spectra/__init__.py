"""Band powers of the masked sky (Section 6)."""
