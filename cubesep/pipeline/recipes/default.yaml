# A cubesep recipe. As it stands it simulates a small sky: `cubesep run recipe.yaml`.
# Relative paths start at this file's folder. Inputs may also be URLs, such as s3://bucket/key.

store: out                      # a folder, or s3://bucket/prefix
instrument: planck2015          # or wmap9, litebird, simons_observatory. Without one, list the channels below.

# channels:                     # new channels, or changes to the preset's
#   030:
#     freq_ghz: 28.4
#     fwhm_arcmin: 32.3         # or beam: FILE
#     bandpass: LFI_RIMO_R3.31.fits
#     unit: K_CMB               # for files whose header has none
# use: [030, 044, 070, 100, 143, 217, 353]    # all channels by default

# Your own maps. With them, check `output`, and keep of `simulate` only `realizations`.
# maps:
#   full: maps/sky_{channel}_full.fits
#   hm1: maps/sky_{channel}_hm1.fits          # splits are optional: hm, hr and yr pairs
#   hm2: maps/sky_{channel}_hm2.fits
# monte_carlo:
#   cmb: mc/cmb_{channel}_{realization}.fits
#   noise: mc/noise_{channel}_{realization}.fits    # or one pattern per split
# mask: mask.fits               # where results are analysed; or {path: FILE, column: GAL070}
# source: ../other/out          # or take the input cubes from another store, in place of all the above

simulate:                       # whatever `maps` and `monte_carlo` do not give
  nside: 64
  beam_scale: 8                 # widens all beams to suit the low Nside
  realizations: 20
  seed: 1

methods: [nilc]                 # also commander, sevem, smica; with options: {nilc: {ell_peaks: [0, 50, 100]}}
output:                         # by default, the finest that the channels allow
  fwhm_arcmin: 120
analyses: [one_point, mismatch] # they need both ensembles; mismatch also needs splits
                                # also: n_point, spectra, parameters, templates, common_mask, comparison
