"""Template fitting (Appendix C)."""
