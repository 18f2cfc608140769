"""The needlet internal linear combination (Appendix B). docs/nilc.md derives the covariances."""
