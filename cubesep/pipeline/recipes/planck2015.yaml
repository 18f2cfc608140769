# The four methods with the settings of Planck 2015 results IX, Appendices A to D, on the archive's maps.
# Put the files in maps/, or change the patterns. Relative paths start at this file's folder.

store: out/planck2015
instrument: planck2015

maps:
  full: maps/HFI_SkyMap_{channel}_2048_R2.02_full.fits
  hm1: maps/HFI_SkyMap_{channel}_2048_R2.02_halfmission-1.fits
  hm2: maps/HFI_SkyMap_{channel}_2048_R2.02_halfmission-2.fits
  hr1: maps/HFI_SkyMap_{channel}_2048_R2.02_full-ringhalf-1.fits
  hr2: maps/HFI_SkyMap_{channel}_2048_R2.02_full-ringhalf-2.fits
channels:                       # for measured beams and bandpasses, add `beam: FILE` and `bandpass: FILE`
  030: &lfi
    maps:
      full: maps/LFI_SkyMap_{channel}_1024_R2.01_full.fits
      hm1: maps/LFI_SkyMap_{channel}_1024_R2.01_year-1-2.fits
      hm2: maps/LFI_SkyMap_{channel}_1024_R2.01_year-3-4.fits
      hr1: maps/LFI_SkyMap_{channel}_1024_R2.01_full-ringhalf-1.fits
      hr2: maps/LFI_SkyMap_{channel}_1024_R2.01_full-ringhalf-2.fits
  044: *lfi
  070: *lfi

lmax: 4000
output:
  nside: 2048
  fwhm_arcmin: 5
  polarization: {nside: 1024, fwhm_arcmin: 10}
  high_pass: [20, 40]           # on E and B only
  resolutions: [256, 64]
  eb: true

methods:                        # each is more accurate with its defaults: write its name alone
  commander:                    # A.3. With WMAP and 408 MHz among the channels, add a 60' level with ramp: [0, 1].
    components: [dust, synchrotron, free_free, co]
    co_threshold: 0.5
    t:
      levels:
        - {fwhm_arcmin: 40, ramp: [200, 300]}
        - {fwhm_arcmin: 7.5, ramp: [1000, 1200], components: [dust, co]}
        - {fwhm_arcmin: 5, components: [dust]}
    p:
      components: [dust, synchrotron]
      levels:
        - {fwhm_arcmin: 40, ramp: [200, 300]}
        - {fwhm_arcmin: 10, channels: [100, 143, 217, 353], components: [dust], ramp: [1800, 2000]}
        - {fwhm_arcmin: 7.5, components: [dust]}    # only so that Q and U reach the lmax of T
  nilc:
    covariance: local           # the paper's estimator
    ell_peaks: [0, 100, 200, 300, 400, 600, 800, 1000, 1400, 1800, 2200, 2800, 3400]    # Table 6
    confidence:                 # B.1. The thresholds, in uK^2, hold only for Planck's noise and resolution.
      t_ell_peak: 1700
      t_ell_width: 200
      t_smoothing_arcmin: 120
      t_threshold: 73.5
      p_filter_arcmin: 30
      p_smoothing_arcmin: 210
      p_threshold: 6.75
  sevem:
    t:                          # C.1. Each map of a difference is smoothed with the other's beam.
      clean: [100, 143, 217]
      combine: [143, 217]
      tilt: 0
      templates:
        - {channels: [030, 044], fwhm_arcmin: 42.1}
        - {channels: [044, 070], fwhm_arcmin: 30.1}
        - {channels: [545, 353], fwhm_arcmin: 6.9}
        - {channels: [857], fwhm_arcmin: 6.7}
    p:                          # C.2. 217 GHz is cleaned only so that Q and U reach the lmax of T.
      clean: [070, 100, 143, 217]
      combine: [100, 143, 217]
      templates:
        - {channels: [030, 044], fwhm_arcmin: 42.1}
        - {channels: [353, 217], fwhm_arcmin: 10}
        - {channels: [217, 143], fwhm_arcmin: 60, clean: [070, 100]}
        - {channels: [217, 100], fwhm_arcmin: 60, clean: [143]}
  smica:                        # D.1 to D.3
    calibration: {rank: 5}
    t: {rank: 6, foreground_lmax: 150, model_lmax: 1500, sky_fraction: 0.97}
    p: {rank: 6, foreground_lmax: 50, model_lmax: 1500, sky_fraction: 0.97}
    filled_share: 0.03
    confidence:
      t_ell_peak: 1700
      t_ell_width: 200
      t_smoothing_arcmin: 210
      t_threshold: 50
      p_filter_arcmin: 30
      p_smoothing_arcmin: 210
      p_threshold: 5

# For the paper's statistics, run the recipe of `cubesep init ffp8` in this folder, and then add the rest.
# source: out/ffp8
# analyses:
#   one_point: {nsides: [2048, 1024, 256, 64]}
#   n_point: {nside: 64, fwhm_arcmin: 160, bins: 60}
#   templates: {channels: [857, 030-044], nside: 256, fwhm_arcmin: 60}
#   spectra: {lmax: 2500, noise: hm}
#   parameters: {lmin: 50, lmax_tt: [1000, 1500, 2000], lmax_ee: [1000, 1500], tau: 0.07, tau_sigma: 0.006}
#   fnl: {lmax: 2000}
#   lensing_b: {bins: 8, apodization_deg: 3}
#   common_mask: {t_scatter: 10, p_scatter: 4}
#   comparison: {nsides: [1024, 64], nside: 128, fwhm_arcmin: 80}
