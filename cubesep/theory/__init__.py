"""CMB spectra and emission laws."""
