"""The notebooks, run as a reader would run them."""

import json
from pathlib import Path

import pytest

import cubesep
from tests.helpers import cluster_in_process, real_sky_score

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def executed(name, folder):
    """The outputs of all the cells. Each figure that a cell ends with must appear."""
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    nbformat.write(notebook, folder / "executed.ipynb")
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    figures = [cell for cell in cells if cell.source.splitlines()[-1].startswith("cubesep.plot_")]
    assert figures and all("image/png" in cell.outputs[-1]["data"] for cell in figures)
    outputs = json.dumps([cell.outputs for cell in cells], ensure_ascii=False)
    assert "Warning:" not in outputs and "The report lacks" not in outputs
    return outputs


def test_every_notebook_is_stored_without_outputs_and_has_a_test():
    paths = list(NOTEBOOKS.glob("*.ipynb"))
    assert paths
    for path in paths:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
        assert f'executed("{path.stem}"' in Path(__file__).read_text(encoding="utf-8")


@pytest.mark.notebooks
def test_the_first_tour(tmp_path):
    assert "lower tail of the kurtosis" in executed("1_first_tour", tmp_path)


@pytest.mark.notebooks
def test_the_four_methods(tmp_path):
    assert "sevem − input" in executed("2_four_methods", tmp_path)
    assert (tmp_path / "four-methods/report.html").is_file()


@pytest.mark.notebooks
def test_the_campaign(tmp_path, bucket, monkeypatch):
    with cluster_in_process() as cluster:
        monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", cluster.scheduler_address)
        monkeypatch.setenv("CUBESEP_STORE", bucket)
        outputs = executed("3_monte_carlo_campaign", tmp_path)
        assert cluster.scheduler.n_tasks > 100
    assert "'mc_noise_nilc'" in outputs and "'solution_nilc'" not in outputs
    assert cubesep.open_catalog(f"{bucket}/campaign")["mc_noise_nilc"].metadata["realizations"] == 50


@pytest.mark.notebooks
def test_the_catalog_queries(tmp_path):
    assert "coarse/cmb_nilc" in executed("4_catalog_queries", tmp_path)
    assert (tmp_path / "smica.fits").is_file()


@pytest.mark.notebooks
def test_the_wmap_sky(tmp_path, data, monkeypatch):
    monkeypatch.setenv("CUBESEP_WMAP", str(data / "wmap9_n128"))
    executed("5_wmap_sky", tmp_path)
    for product in cubesep.open_catalog(tmp_path / "wmap").search(kind="cmb").values():
        assert real_sky_score(product.read()["maps"].values[0, 0], data) < 6.5
