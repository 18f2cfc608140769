"""ΛCDM parameters from band powers (Section 6)."""
