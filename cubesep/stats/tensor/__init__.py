"""The tensor-to-scalar ratio."""
