"""N-point correlation functions (Section 7.2 and Appendix E.3)."""
