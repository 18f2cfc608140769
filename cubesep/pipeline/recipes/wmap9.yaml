# NILC on the five WMAP 9-year band maps.
# Put the files in maps/, or change the pattern. Relative paths start at this file's folder.

store: out/wmap9
instrument: wmap9

maps:
  full: maps/wmap_band_iqumap_r9_9yr_{channel}_v5.fits

# The preset's beams are Gaussian, and WMAP's are not. For accurate spectra, give the measured ones.
# For the maps that are smoothed to one degree, give `fwhm_arcmin: 60` for each channel instead.
# channels:
#   K: {beam: beams/wmap_ampl_bl_K1_9yr_v5p1.txt}
#   Ka: {beam: beams/wmap_ampl_bl_Ka1_9yr_v5p1.txt}
#   Q: {beam: beams/wmap_ampl_bl_Q1_9yr_v5p1.txt}
#   V: {beam: beams/wmap_ampl_bl_V1_9yr_v5p1.txt}
#   W: {beam: beams/wmap_ampl_bl_W1_9yr_v5p1.txt}

methods: [nilc]
output:
  fwhm_arcmin: 60

# For statistics, against simulations whose noise is estimated from the maps:
# mask: {path: maps/wmap_temperature_kq85_analysis_mask_r9_9yr_v5.fits, column: TEMPERATURE}
# simulate: {realizations: 100}
# analyses: [one_point]
