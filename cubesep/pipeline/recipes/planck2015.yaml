# NILC with the settings of Planck 2015 results IX, Appendix B, on the archive's 2015 maps.
# Put the files in maps/, or change the patterns. Relative paths start at this file's folder.

store: out/planck2015
instrument: planck2015

maps:
  full: maps/HFI_SkyMap_{channel}_2048_R2.02_full.fits
  hr1: maps/HFI_SkyMap_{channel}_2048_R2.02_full-ringhalf-1.fits
  hr2: maps/HFI_SkyMap_{channel}_2048_R2.02_full-ringhalf-2.fits
channels:                       # for measured beams and bandpasses, add `beam: FILE` and `bandpass: FILE`
  030: &lfi
    maps:
      full: maps/LFI_SkyMap_{channel}_1024_R2.01_full.fits
      hr1: maps/LFI_SkyMap_{channel}_1024_R2.01_full-ringhalf-1.fits
      hr2: maps/LFI_SkyMap_{channel}_1024_R2.01_full-ringhalf-2.fits
  044: *lfi
  070: *lfi

lmax: 4000
output:
  nside: 2048
  fwhm_arcmin: 5
  polarization: {nside: 1024, fwhm_arcmin: 10}

methods:
  nilc:
    covariance: local           # the paper's estimator; remove this line for the more accurate default
    ell_peaks: [0, 100, 200, 300, 400, 600, 800, 1000, 1400, 1800, 2200, 2800, 3400]    # Table 6
    confidence:                 # B.1. The thresholds, in uK^2, hold only for Planck's noise and resolution.
      t_ell_peak: 1700
      t_ell_width: 200
      t_smoothing_arcmin: 120
      t_threshold: 73.5
      p_filter_arcmin: 30
      p_smoothing_arcmin: 210
      p_threshold: 6.75

# With the FFP8 ensembles:
# unit: K_CMB                   # for files whose header has none
# monte_carlo:
#   cmb: ffp8/ffp8_cmb_scl_{channel}_full_map_mc_{realization}.fits
#   noise: ffp8/ffp8_noise_{channel}_full_map_mc_{realization}.fits
# analyses:
#   one_point: {nsides: [2048, 1024, 256, 64]}
#   n_point: {nside: 64, fwhm_arcmin: 160, bins: 60}
#   templates: {channels: [857, 030-044], nside: 256, fwhm_arcmin: 60}
#   common_mask: {t_scatter: 10, p_scatter: 4}
#   comparison: {nsides: [1024, 64], nside: 128, fwhm_arcmin: 80}
