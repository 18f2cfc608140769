# Brings the FFP10 simulations of Planck 2018 into a store, for `cubesep init planck2018` to take as its `source`.
# Put the files in ffp10/ and instrument/, or change the patterns. The archive has 1000 realizations of the CMB
# and 300 of the noise, and a run needs both: fetch those from 0 to 299.

store: out/ffp10
instrument: planck2015          # the channels' names and frequencies

monte_carlo:
  cmb: ffp10/febecop_ffp10_lensed_scl_cmb_{channel}_mc_{realization}.fits
  noise: ffp10/ffp10_noise_{channel}_full_map_mc_{realization}.fits

# A `unit` serves files whose header has none. 545 and 857 GHz have none here, as theirs may be MJy/sr.
channels:
  030: &lfi
    unit: K_CMB
    beam: instrument/LFI_RIMO_R3.31.fits
    bandpass: instrument/LFI_RIMO_R3.31.fits
  044: *lfi
  070: *lfi
  100: &hfi
    unit: K_CMB
    beam: instrument/BeamWf_HFI_R3.01/Bl_TEB_R3.01_fullsky_{channel}x{channel}.fits
    bandpass: instrument/HFI_RIMO_R3.00.fits
  143: *hfi
  217: *hfi
  353:
    <<: *hfi
    monte_carlo:
      noise: ffp10/ffp10_noise_353_psb_full_map_mc_{realization}.fits
  545: &unpolarized
    beam: instrument/BeamWf_HFI_R3.01/Bl_T_R3.01_fullsky_{channel}x{channel}.fits
    bandpass: instrument/HFI_RIMO_R3.00.fits
  857: *unpolarized

# To run methods on the simulated sky, add it, with `methods`.
# maps: ffp10/ffp10_newdust_total_{channel}_full_map.fits
