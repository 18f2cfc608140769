"""FITS and text files, in and out."""
