"""Numerics on the sphere: numpy in, numpy out."""
