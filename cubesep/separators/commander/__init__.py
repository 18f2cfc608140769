"""Bayesian parametric fitting (Appendix A)."""
