# The four methods, with their defaults, on the Planck 2018 maps with their measured beams and bandpasses.
# Put the files in maps/ and instrument/, or change the patterns. Relative paths start at this file's folder.

store: out/planck2018
instrument: planck2015          # the channels' names and frequencies

maps:
  full: maps/HFI_SkyMap_{channel}_2048_R3.01_full.fits
  hm1: maps/HFI_SkyMap_{channel}_2048_R3.01_halfmission-1.fits
  hm2: maps/HFI_SkyMap_{channel}_2048_R3.01_halfmission-2.fits
channels:
  030: &lfi
    beam: instrument/LFI_RIMO_R3.31.fits
    bandpass: instrument/LFI_RIMO_R3.31.fits
    maps:                       # all three without the bandpass correction, so that the halves match the whole
      full: maps/LFI_SkyMap_{channel}_1024_R3.00_full.fits
      hm1: maps/LFI_SkyMap_{channel}_1024_R3.00_year-1-2.fits
      hm2: maps/LFI_SkyMap_{channel}_1024_R3.00_year-3-4.fits
  044: *lfi
  070: *lfi
  100: &hfi
    beam: instrument/BeamWf_HFI_R3.01/Bl_TEB_R3.01_fullsky_{channel}x{channel}.fits
    bandpass: instrument/HFI_RIMO_R3.00.fits
  143: *hfi
  217: *hfi
  353:
    <<: *hfi
    maps:                       # of the polarization-sensitive bolometers alone
      full: maps/HFI_SkyMap_353-psb_2048_R3.01_full.fits
      hm1: maps/HFI_SkyMap_353-psb_2048_R3.01_halfmission-1.fits
      hm2: maps/HFI_SkyMap_353-psb_2048_R3.01_halfmission-2.fits
  545: &unpolarized
    beam: instrument/BeamWf_HFI_R3.01/Bl_T_R3.01_fullsky_{channel}x{channel}.fits
    bandpass: instrument/HFI_RIMO_R3.00.fits
  857: *unpolarized

methods: [commander, nilc, sevem, smica]

# For statistics, run the recipe of `cubesep init ffp10` in this folder, and then add the rest.
# source: out/ffp10
# mask:
#   T: maps/COM_Mask_CMB-common-Mask-Int_2048_R3.00.fits
#   P: maps/COM_Mask_CMB-common-Mask-Pol_2048_R3.00.fits
# analyses: [one_point, spectra]
