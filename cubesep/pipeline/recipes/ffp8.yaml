# Brings the FFP8 simulations of Planck 2015 into a store, for `cubesep init planck2015` to take as its `source`.
# Put the files in ffp8/, or change the patterns. The CMB and the noise need the same realizations.

store: out/ffp8
instrument: planck2015

monte_carlo:
  cmb: ffp8/ffp8_cmb_scl_{channel}_full_map_mc_{realization}.fits
  noise: ffp8/ffp8_noise_{channel}_full_map_mc_{realization}.fits

# A `unit` serves files whose header has none. 545 and 857 GHz have none here, as theirs may be MJy/sr.
channels:
  030: &kelvin {unit: K_CMB}
  044: *kelvin
  070: *kelvin
  100: *kelvin
  143: *kelvin
  217: *kelvin
  353: *kelvin
