"""Example queries on one or more stores: python catalog/queries.py STORE..."""

import sys

import cubesep

catalog = cubesep.open_catalog(sys.argv[1:])

print("The CMB maps:")
maps = catalog.search(kind="cmb")
print(maps)

print("\nWhatever has half-mission splits:")
print(catalog.search(split="hm1"))

print("\nThe ensembles that NILC or SMICA has cleaned:")
print(catalog.search(kind=["mc_cmb", "mc_noise"], method=["nilc", "smica"]))

print("\nEach map's temperature rms in its own mask. Only this query reads pixels.")
for name, product in maps.items():
    cmb = product.read()
    temperature = cmb["maps"].sel(split="full", stokes="I").where(cmb["mask"].sel(mask_field="T"))
    print(f"{name}: {float(temperature.std()):.1f} µK at {product.metadata['fwhm_arcmin']:g}′")

print("\nThe files behind each map:")
for name, product in maps.items():
    print(name, *sorted({file for one in product.lineage().walk() for file in one.files}), sep="\n  ")
