"""Primordial non-Gaussianity and the ISW-lensing bispectrum."""
