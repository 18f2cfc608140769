"""The same sky, in every layout that users bring, reads as the same cube."""

import gzip

import healpy as hp
import numpy as np
import pytest
from astropy import units

from cubesep import Channel
from cubesep.errors import InputError
from cubesep.formats.header import read_header
from cubesep.formats.maps import MapFile, reading_of_maps, reading_of_mask
from tests.helpers import write_map, write_table

SKY = np.random.default_rng(0).normal(0, 100, (3, 3072)).astype(np.float32)
HITS = np.arange(3072, dtype=np.int32)
COVARIANCES = {
    f"{pair}_COV": np.full(3072, (n + 1) * 1e-12, "f4") for n, pair in enumerate(["II", "IQ", "IU", "QQ", "QU", "UU"])
}
_NU = 143 * units.GHz
MJYSR = (1 * units.uK).to_value("MJy/sr", units.thermodynamic_temperature(_NU, 2.7255 * units.K))
UK_RJ = (MJYSR * units.MJy / units.sr).to_value("uK", units.brightness_temperature(_NU))


def reading(path, channel_unit=None, default_unit=None, **keys):
    file = MapFile(url=str(path), **keys)
    return reading_of_maps(
        file, read_header(file), Channel("143", 143, 0), channel_unit, default_unit, with_variance=True
    )


def explicit(path, pixels):
    columns = {"PIXEL": pixels, **dict(zip("IQU", SKY[:, hp.nest2ring(16, pixels)], strict=True))}
    return write_table(path, columns, "uK", NSIDE=16, ORDERING="NESTED", INDXSCHM="EXPLICIT")


def by_healpy(path, maps, **options):
    hp.write_map(path, maps, **options)
    return path


LAYOUTS = {
    "HFI": lambda path: write_map(
        path,
        SKY * 1e-6,
        "Kcmb",
        nested=True,
        extra={"HITS": HITS, **COVARIANCES},
        COORDSYS="GALACTIC",
        BAD_DATA=-1.6375e30,
    ),
    "HFI, unpolarized": lambda path: write_map(
        path, SKY[0] * MJYSR, "MJY/SR", extra={"HITS": HITS, "II_COV": SKY[1] ** 2}
    ),
    "LFI": lambda path: write_map(path, SKY * 1e-6, "K_CMB", ["I_Stokes", "Q_Stokes", "U_Stokes"], nested=True),
    "WMAP": lambda path: write_map(
        path, SKY * 1e-3, "mK,thermodynamic", ["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"], extra={"N_OBS": HITS}
    ),
    "WMAP, unpolarized": lambda path: write_map(path, SKY[0] * 1e-3, "mK", ["TEMPERATURE"], extra={"N_OBS": HITS}),
    "healpy": lambda path: by_healpy(path, SKY.astype(float), column_units="uK"),
    "healpy, unpolarized": lambda path: by_healpy(path, SKY[0], column_units="uK"),
    "IAU": lambda path: write_map(path, SKY * np.float32([[1], [1], [-1]]), POLCCONV="IAU"),
    "PySM": lambda path: write_map(path, SKY * UK_RJ, "uK_RJ", per_row=1024, NSIDE="16"),
    "wrong NPIX": lambda path: write_map(path, SKY, NPIX=17, FIRSTPIX=1, LASTPIX=3072),
    "no NSIDE": lambda path: write_map(path, SKY, NSIDE=None),
    "columns out of order": lambda path: write_map(path, SKY[::-1], names=["U", "Q", "I"]),
    "unit on I only": lambda path: write_map(path, SKY, {"I_STOKES": "uK"}),
    "explicit": lambda path: explicit(path, np.random.default_rng(1).permutation(3072)),
}


@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_maps(tmp_path, layout, name):
    maps, observed, *_ = reading(LAYOUTS[layout](tmp_path / name)).read_maps()
    np.testing.assert_allclose(maps, SKY[: 1 if "unpolarized" in layout else 3], rtol=2e-6)
    assert maps.dtype == np.float32
    assert observed.all()


@pytest.mark.parametrize(("convention", "expected"), [("COSMO", [1, 2, 3, 4, 5, 6]), ("IAU", [1, 2, -3, 4, -5, 6])])
def test_variances_come_in_square_microkelvin(tmp_path, convention, expected):
    units = {"I_STOKES": "mK", **dict.fromkeys(COVARIANCES, "(K_CMB)^2")}
    path = write_map(tmp_path / "map.fits", SKY, units, extra=COVARIANCES, POLCCONV=convention)
    np.testing.assert_allclose(reading(path).read_maps()[2][:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("blank", [hp.UNSEEN, np.nan, np.inf, -999])
def test_missing_pixels_are_filled_and_recorded(tmp_path, blank):
    holed = SKY * 1e-6
    holed[0, 100], holed[1, 200] = blank, blank
    maps, observed = reading(write_map(tmp_path / "map.fits", holed, "K", nested=True, BAD_DATA=-999)).read_maps()
    assert np.argwhere(~observed).tolist() == [[0, 100], [1, 200]]
    assert maps[0, 100] == pytest.approx(SKY[0, hp.get_all_neighbours(16, 100)].mean(), 1e-4)
    assert maps[0, 200] == pytest.approx(SKY[0, 200])


def test_zero_where_there_are_no_hits_is_missing(tmp_path):
    maps = SKY.copy()
    maps[:, [0, 5]] = 0
    observed = reading(write_map(tmp_path / "map.fits", maps, extra={"N_OBS": HITS})).read_maps()[1]
    assert np.argwhere(~observed).tolist() == [[0, 0], [1, 0]]


def test_a_footprint_is_recorded_and_not_filled(tmp_path):
    maps, observed = reading(explicit(tmp_path / "map.fits", np.arange(1000))).read_maps()
    assert observed.sum(axis=1).tolist() == [1000, 1000]
    assert np.isnan(maps[:, ~observed[0]]).all()


def test_real_files_read_as_healpy_reads_them(data):
    path = data / "wmap7_n32/wmap_band_iqumap_r9_7yr_W_v4_udgraded32_masked.fits"
    maps, observed = reading(path, "mK").read_maps()
    theirs = hp.read_map(path, field=None)
    np.testing.assert_array_equal(observed[0], theirs[0] > -1e29)
    np.testing.assert_allclose(maps[:, observed[0]], 1e3 * theirs[:, observed[0]], rtol=1e-6)
    mask = MapFile(url=str(data / "masks/planck2018_lensing_mask_n2048.fits.gz"))
    assert reading_of_mask(mask, read_header(mask)).nside == 2048


def test_units_from_the_recipe(tmp_path):
    bare, stated = write_map(tmp_path / "bare.fits", SKY, None), write_map(tmp_path / "stated.fits", SKY, "mK")
    assert reading(bare, "mK", "K").microkelvin[0] == 1e3
    assert reading(bare, None, "K").microkelvin[0] == 1e6
    assert reading(stated, None, "mK_CMB").microkelvin[0] == 1e3
    assert reading(stated, unit="K").microkelvin[0] == 1e6
    with pytest.raises(InputError, match="is in mK, but channel 143 says K"):
        reading(stated, "K")


def test_a_mask_is_picked_by_column(tmp_path):
    kept = (SKY > 0).astype(np.uint8)
    file = MapFile(url=str(write_map(tmp_path / "masks.fits", kept, None, ["GAL020", "GAL070", "GAL099"], nested=True)))
    with pytest.raises(InputError, match="GAL020, GAL070, GAL099"):
        reading_of_mask(file, read_header(file))
    mask = reading_of_mask(MapFile(url=file.url, column="gal070"), read_header(file)).read_mask()
    np.testing.assert_array_equal(mask, kept[1])


@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.5, 0.9])
def test_a_file_cut_anywhere_is_refused_from_its_header(tmp_path, name, share):
    path = write_map(tmp_path / name, SKY)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"{name}.*fetch it again"):
        reading(path)


def test_a_web_page_saved_as_a_map_is_refused(tmp_path):
    (tmp_path / "map.fits.gz").write_bytes(b"<html>404</html>")
    (tmp_path / "map.fits").write_bytes(gzip.compress(b"<html>404</html>"))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="fetch it again"):
            reading(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ORDERING": None}, "does not state its ORDERING"),
        ({"NSIDE": 32}, "NSIDE of 32 needs"),
        ({"NSIDE": 16384}, "above the limit of 8192"),
        ({"names": ["A", "B", "C"]}, "cannot tell which"),
        ({"names": ["I", "POL_Q", "POL_U"]}, "cannot tell which"),
        ({"names": ["Q", "U"]}, "cannot tell which"),
        ({"unit": "K km/s"}, "unknown unit"),
        ({"COORDSYS": "X"}, "unknown frame"),
    ],
)
def test_ambiguous_headers_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        reading(write_map(tmp_path / "map.fits", SKY, **options))
