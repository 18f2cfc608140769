"""The figures, the tables, and the page that a run leaves in its store."""

import base64
import io
import os
import shutil
from html.parser import HTMLParser

import dask.array as da
import fsspec
import healpy as hp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import cubesep
from cubesep.errors import DamagedProduct, InputError
from cubesep.pipeline import report
from cubesep.pipeline.progress import Reporter
from cubesep.pipeline.run import make_plan
from cubesep.report import page, tables
from cubesep.report.contents import sections
from cubesep.report.exhibits import Item
from cubesep.report.page import _failed
from cubesep.report.projection import pictures
from cubesep.store.store import Store
from tests.helpers import CHANNELS, high_latitude, null_skies, small_inputs

pytestmark = pytest.mark.usefixtures("client")
ODD_CHANNELS = ["<script>alert(1)</script>", "../x", r"$\nothing{$", "_low"]
ODD_RUN = '"><img src=x onerror=alert(2)>{{ 6 * 7 }}'


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(content.decode())
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def row(self, heading, count):
        """The texts that follow one."""
        return self.texts[self.texts.index(heading) + 1 :][:count]


def tiny(store, **changes):
    """A run with one figure."""
    return {"store": str(store), "instrument": "wmap9", "use": ["V"], "simulate": {"nside": 8}, **changes}


@pytest.fixture(scope="module")
def finished(client, tmp_path_factory):
    channels = {
        name: {"freq_ghz": one[0], "fwhm_arcmin": one[1]}
        for name, one in zip(ODD_CHANNELS, CHANNELS.values(), strict=True)
    }
    recipe = {
        "name": ODD_RUN,
        "store": str(tmp_path_factory.mktemp("report") / "store"),
        "channels": channels,
        "depth_uk_arcmin": 100,
        "simulate": {"nside": 16, "realizations": 8, "foregrounds": ["dust"]},
        "methods": ["nilc", "smica"],
        "analyses": {
            **{name: {} for name in ("one_point", "templates", "spectra", "mismatch", "comparison")},
            "n_point": {"nside": 4, "shapes": "two_point"},
        },
    }
    cubesep.run(recipe, quiet=True)
    return recipe


def page_of(recipe):
    with fsspec.open(f"{recipe['store']}/report.html") as file:
        return Page(file.read())


def results(recipe, kind):
    found = cubesep.open_catalog(recipe["store"]).search(kind=kind)
    return {one.metadata.get("label"): one.read().compute(scheduler="synchronous") for one in found.values()}


def test_the_page_needs_no_other_file_and_has_a_section_for_all_that_was_computed(finished):
    parsed = page_of(finished)
    sources = [attrs["src"] for _, attrs in parsed.tags if "src" in attrs]
    assert len(sources) == 3 + 2 + 2 + 1 + 1 + 2 + 1 + 4 + 1  # by section
    for source in sources:
        kind, _, content = source.removeprefix("data:image/").partition(";base64,")
        image = Image.open(io.BytesIO(base64.b64decode(content)))
        assert image.format.lower() == kind and np.asarray(image.convert("L")).std() > 10
    links = [attrs["href"] for _, attrs in parsed.tags if "href" in attrs]
    assert links == [f"#{attrs['id']}" for _, attrs in parsed.tags if "id" in attrs]
    assert parsed.row("CMB maps", 8) == [
        "Comparison", "Power spectra", "Templates", "Mismatch", "One-point statistics", "N-point functions", "Methods",
        "Inputs",
    ]  # fmt: skip
    assert "mismatch_nilc: the data's noise amplitude" in parsed.text


def test_names_that_look_like_markup_or_paths_stay_text(finished):
    parsed = page_of(finished)
    assert {tag for tag, _ in parsed.tags} <= set(
        "html head meta title style body h1 h2 p i br nav a ul li figure figcaption img table thead tbody tr th td "  # noqa: SIM905
        "details summary pre".split()
    )
    assert not any(name.startswith("on") for _, attrs in parsed.tags for name in attrs)
    assert ODD_RUN in parsed.texts
    assert f"{ODD_CHANNELS[0]}-{ODD_CHANNELS[1]}, T" in parsed.texts  # a template, in its table
    assert all(f"sky_{name}" in parsed.texts for name in ODD_CHANNELS)
    legend = cubesep.plot_weights(results(finished, "solution")["nilc"]).legends[0]
    assert sorted(text.get_text().replace(r"\$", "$") for text in legend.texts) == sorted(ODD_CHANNELS)
    assert os.listdir(f"{finished['store']}/..") == ["store"]  # noqa: PTH208


def test_the_tables_hold_the_products_numbers(finished):
    parsed = page_of(finished)
    tails = [one["lower_tail"].sel(mask_field="T", nside=16) for one in results(finished, "one_point").values()]
    for statistic in ("variance", "kurtosis"):
        expected = [f"{one.sel(statistic=statistic).item():.1%}" for one in tails]
        assert parsed.row(f"lower tail of the {statistic}", 3) == ["T, Nside 16", *expected]
    table = tables.comparison(results(finished, "comparison")[None])
    smica = results(finished, "cmb")["smica"]
    rows = table.loc[f"σ of the maps at Nside 16 and {smica.attrs['fwhm_arcmin']:.4g}′, µK", "smica"]
    own = smica["maps"].values[0, 2, smica["mask"].values[1]].std(ddof=1)
    assert float(rows["confidence mask, U"]) == pytest.approx(own, 1e-3)


def test_the_figures_hold_the_products_numbers_and_leave_matplotlib_as_it_was(finished):
    settings = dict(matplotlib.rcParams)
    spectra, one_point, n_point = (results(finished, kind) for kind in ("spectra", "one_point", "n_point"))
    upper, lower = cubesep.plot_spectra(spectra).axes[1:5:3]
    bands = spectra["smica"].sel(spectrum="EE")
    np.testing.assert_array_equal(upper.containers[1].lines[0].get_ydata(), bands["dl"])
    model = upper.lines[0].get_ydata()
    cl = cubesep.Cosmology().spectra(int(bands["ell_max"][-1])).lensed[1]
    dl = cl * np.arange(cl.size) * np.arange(1, cl.size + 1) / (2 * np.pi)
    np.testing.assert_allclose(model[0], dl[2 : int(bands["ell_max"][0]) + 1].mean(), 0.3)
    np.testing.assert_allclose(
        lower.lines[0].get_ydata(), ((one := spectra["nilc"].sel(spectrum="EE"))["dl"] - model) / one["sigma"]
    )

    panel = cubesep.plot_one_point(one_point, field="P").axes[4]
    assert (panel.get_title(), panel.get_xlabel()) == ("Nside 8", "skewness of P")
    assert panel.lines[1].get_xdata()[0] == one_point["smica"]["value"].sel(
        mask_field="P", nside=8, statistic="skewness"
    )
    assert panel.patches[0].get_data().values.sum() == 8
    panel = cubesep.plot_n_point(n_point["nilc"]).axes[3]
    np.testing.assert_array_equal(
        panel.lines[0].get_ydata(), n_point["nilc"]["difference"].sel(function="two_point_QQ")
    )
    assert not plt.get_fignums() and dict(matplotlib.rcParams) == settings


def test_pictures_are_projected_as_healpy_does_from_any_blocks():
    numbers = xr.DataArray(np.arange(3072.0), dims="cell")
    views = {
        None: hp.projector.MollweideProj(xsize=800),
        (96, 30, 20): hp.projector.GnomonicProj(
            rot=(96, 30), xsize=400, reso=np.degrees(2 * np.tan(np.radians(10))) * 60 / 400
        ),
    }
    for patch, view in views.items():
        theirs = view.projmap(numbers.values, lambda *vector: hp.vec2pix(16, *vector))[::-1]
        ours = pictures(numbers, patch)
        assert (ours == theirs)[np.isfinite(theirs)].mean() > 0.9  # healpy's points lie up to half a step away
        np.testing.assert_array_equal(pictures(numbers.chunk(500), patch), ours)


def test_maps_share_a_scale_and_are_grey_where_their_own_field_is_masked():
    skies, kept = sum(null_skies(1, 2)), high_latitude(16)
    cubes = {
        "a": cubesep.cmb_from_arrays(skies[0], 640, mask={"P": kept}),
        "b": cubesep.cmb_from_arrays(skies[1, 0], 640),
    }
    figure = cubesep.plot_maps(cubes)
    i, q, _, other = (panel.images[0] for panel in figure.axes[:4])
    assert [panel.get_title() for panel in figure.axes[1:4:2]] == ["a, Q, 640′, Nside 16", "b, I, 640′, Nside 16"]
    assert i.get_clim() == other.get_clim() == pytest.approx(3 * skies[:, 0].std() * np.array([-1, 1]), 0.15)
    assert not i.get_array().mask.any() and q.get_array().mask[200].all() and not q.get_array().mask[50].any()
    assert cubesep.plot_masks(cubes["a"]).axes[1].get_title().endswith(f"P, keeps {kept.mean():.1%}")


def items_of(**products):
    return [Item(name, *name.split("_"), lambda one=one: one) for name, one in products.items()]


def test_products_with_no_figure_of_their_own_are_shown_in_their_units():
    skies, inside = sum(null_skies(2, 2)), high_latitude(16)
    cmb = cubesep.cmb_from_arrays(skies[0, 0], 640).compute()
    y = cmb.assign(maps=(1e-8 * cmb["maps"]).where(xr.DataArray(inside, dims="cell"))).assign_attrs(unit="Compton y")
    by_channel = xr.Dataset(
        {"maps": (("channel", "stokes", "cell"), skies, {"unit": "K"})}, {"channel": ["a", "b"], "stokes": list("IQU")}
    )
    by_channel["ensemble"] = (
        ("realization", "cell"),
        da.zeros((9, 3072)).map_blocks(pytest.fail, meta=np.zeros((0, 0))),
    )
    items = items_of(
        tsz_nilc=y,
        gnilc_gnilc=by_channel,
        r_nilc=xr.Dataset({"r": 0.0123, "sigma": 0.004, "likelihood": ("grid", np.ones(5))}),
        solution_hilc=cubesep.HILC().fit(small_inputs()["sky"]).dataset,
    )
    found = {heading: [one.make() for one in each] for heading, each in sections(items, cubesep.Cosmology()).items()}
    (tsz, gnilc), (r,), (hilc,) = (found[name] for name in ("Other products", "Tensor modes", "Methods"))
    assert tsz.axes[1].get_xlabel() == "I, Compton y" and tsz.axes[0].images[0].get_array().mask[200].all()
    assert tsz.axes[0].images[0].norm.vmax == pytest.approx(3e-8 * skies[0, 0, inside].std(), 0.15)
    assert (gnilc.axes[4].get_title(), gnilc.axes[10].get_xlabel()) == ("gnilc, channel b", "Q, K")
    assert r.to_dict() == {"nilc": {"r": "0.01230", "sigma": "0.004000"}}
    np.testing.assert_allclose(np.nansum([line.get_ydata() for line in hilc.axes[0].lines[:4]], axis=0), 1, 1e-4)
    with pytest.raises(InputError, match="draw them apart"):
        cubesep.plot_maps({"cmb": cmb, "y": y})


def test_each_output_of_a_method_and_its_bias_are_shown():
    halves = cubesep.halves(cubesep.Simulation(nside=8, beam_scale=20).sky("wmap9")["V"].to_dataset()).compute()
    other = halves.assign_attrs(target="foreground")
    items = [Item(f"halves_{name}_gnilc", "halves", "gnilc", lambda: other) for name in ("K", "W")]
    bins = {"field": ["T"], "ell_min": ("ell_bin", [2, 10]), "ell_max": ("ell_bin", [9, 19])}
    bias = xr.Dataset({"response": (("field", "ell_bin"), [[0.9, 0.99]])}, bins)
    items += items_of(halves_nilc=halves, bias_nilc=bias.assign(sigma=bias["response"] / 100))
    found = sections(items, cubesep.Cosmology())
    cmb, others, response = (one.make() for heading in ("CMB maps", "Methods") for one in found[heading])
    assert cmb.axes[0].get_title().startswith("nilc, I")
    assert [panel.get_title() for panel in others.axes[:6:3]] == ["foreground, K_gnilc", "foreground, W_gnilc"]
    assert response.axes[0].containers[0].lines[0].get_xydata().tolist() == [[5.5, 0.9], [14.5, 0.99]]


@pytest.mark.parametrize("value", [0.0, 7.0, np.nan])
def test_a_blank_map_is_drawn_blank(value):
    cube = cubesep.cmb_from_arrays(np.ones(768), 640).compute()
    figure = cubesep.plot_maps(cube.assign(maps=cube["maps"] * value))
    figure.draw_without_rendering()
    low, high = figure.axes[0].images[0].get_clim()
    assert low < np.nan_to_num(value) < high


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda cmb: cubesep.plot_maps(cmb["maps"]), "takes a product as a Dataset"),
        (lambda cmb: cubesep.plot_maps({}), "takes a product as a Dataset"),
        (lambda cmb: cubesep.plot_maps(cmb.expand_dims(realization=2)), r"isel\(realization=0\)"),
        (lambda cmb: cubesep.plot_maps(cmb, patch=(0, 100, 20)), "a patch is"),
        (lambda cmb: cubesep.plot_spectra({"mine": cmb}), "needs `windows`, which mine lacks"),
        (lambda cmb: cubesep.plot_weights(cmb), "no weights"),
        (lambda cmb: cubesep.plot_product(cmb.expand_dims(realization=2)), "neither an ensemble"),
        (lambda cmb: tables.fnl(cmb), "needs `fnl`"),
    ],
)
def test_the_wrong_product_is_refused_in_one_line(draw, message):
    with pytest.raises(InputError, match=message):
        draw(cubesep.cmb_from_arrays(np.ones(768), 640))


def test_a_rerun_redraws_only_what_changed_and_names_the_stores_other_runs(store_url, monkeypatch, capsys):
    first, second = tiny(store_url, name="first"), tiny(store_url, name="second", use=["W"])
    cubesep.run(first)
    assert f"Report: {store_url}/report.html" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(report, "_page", lambda *_: pytest.fail("the same run was drawn again"))
        cubesep.run(first, quiet=True)
    cubesep.run(second, quiet=True)
    parsed = page_of(second)
    assert "sky_W" in parsed.texts and "sky_V" not in parsed.texts and "also holds “first”" in parsed.text
    cubesep.run(first, quiet=True)
    assert "also holds “second”" in page_of(first).text
    with fsspec.open(f"{store_url}/report.html") as file:
        assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in file.read()


def test_no_page_is_written_when_it_is_off_or_by_a_range_or_over_a_users_own(tmp_path, capsys):
    recipe, path = tiny(tmp_path, simulate={"nside": 8, "realizations": 2}), tmp_path / "report.html"
    cubesep.run(recipe, realizations="0:1", quiet=True)
    cubesep.run(recipe | {"report": False}, quiet=True)
    assert not path.exists()
    report.write_report(make_plan(recipe | {"use": ["W"]}), Reporter())  # overtaken by a run of the same name
    assert not path.exists()
    path.write_text("my own")
    cubesep.run(recipe)
    assert path.read_text() == "my own" and "was left alone" in capsys.readouterr().err


def test_the_page_reads_no_ensemble_but_does_not_hide_a_damaged_map(tmp_path):
    recipe = tiny(
        tmp_path, use=None, methods=["nilc"], simulate={"nside": 8, "realizations": 2, "store_ensembles": True}
    )
    cubesep.run(recipe | {"report": False}, quiet=True)
    ensembles = list(tmp_path.glob("products/*mc_*"))
    assert len(ensembles) == 12
    for folder in ensembles:
        shutil.rmtree(folder)
    cubesep.run(recipe, quiet=True)
    assert "mc_noise_nilc" in page_of(recipe).texts
    (tmp_path / "report.html").unlink()
    shutil.rmtree(next(tmp_path.glob("products/cmb-*/*/maps/c")))
    with pytest.raises(DamagedProduct):
        cubesep.run(recipe, quiet=True)


def test_the_inputs_of_a_source_are_drawn_as_its_own_page_draws_them(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_CELLS_PER_READ", 512)
    first = tiny(tmp_path / "first", simulate={"nside": 8, "realizations": 2})
    cubesep.run(first, quiet=True)
    shutil.rmtree(next(tmp_path.glob("first/products/sky_mc_cmb-*/*/maps/c")))
    cubesep.run(second := {"store": str(tmp_path / "second"), "source": first["store"]}, quiet=True)
    own, taken = ([attrs["src"] for tag, attrs in page_of(one).tags if tag == "img"] for one in (first, second))
    assert len(own) == 1 and taken == own


def test_large_maps_are_read_in_pieces(finished, monkeypatch):
    store = Store(finished["store"])
    monkeypatch.setattr(report, "_CELLS_PER_READ", 1024)
    pieces = report._opened(store, store.runs()[-1].products["cmb_nilc"])
    assert pieces["maps"].data.chunksize == (1, 1, 1024)
    xr.testing.assert_identical(pieces.compute(scheduler="synchronous"), results(finished, "cmb")["nilc"])


def test_a_figure_that_fails_costs_neither_the_run_nor_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(page, "_failed", _failed)
    monkeypatch.setattr("cubesep.report.maps.plot_channels", lambda _: 1 / 0)
    cubesep.run(recipe := tiny(tmp_path))
    assert "could not be drawn: ZeroDivisionError" in page_of(recipe).text
    assert "The report lacks 1 of its figures" in capsys.readouterr().err
