"""NaMaster's side of `benchmarks.spectra`, run by the Python that has it: `python namaster_peer.py IN.npz OUT.npz`."""

import sys
import time

import numpy as np
import pymaster as nmt


def spectra(maps, given, workspaces, **options):
    """TT, EE, BB, TE, TB and EB. The coupling matrices go into `workspaces` if they are not there."""
    edges, weights, transfer = given["edges"], given["weights"], given["transfer"]
    lmax = int(edges[-1]) - 1
    t = nmt.NmtField(weights[0], maps[:1], beam=transfer[0], lmax=lmax, **options)
    p = nmt.NmtField(weights[1], maps[1:], beam=transfer[1], lmax=lmax, **options)
    pairs = ((t, t), (t, p), (p, p))
    if not workspaces:
        bins = nmt.NmtBin.from_edges(edges[:-1], edges[1:], is_Dell=True)
        workspaces += [nmt.NmtWorkspace.from_fields(*pair, bins) for pair in pairs]
    (tt,), (te, tb), (ee, eb, _, bb) = (
        one.decouple_cell(nmt.compute_coupled_cell(*pair)) for one, pair in zip(workspaces, pairs, strict=True)
    )
    return np.array([tt, ee, bb, te, tb, eb])


def main(source, target):
    given, workspaces, found = dict(np.load(source)), [], {"version": nmt.__version__}
    for name, options in (
        ("first", {}),
        ("further", {}),
        ("no_iterations", {"n_iter": 0}),
        ("no_iterations", {"n_iter": 0}),
    ):
        started = time.process_time()
        found[name] = spectra(given["maps"], given, workspaces, **options)
        found[f"{name}_seconds"] = min(time.process_time() - started, found.get(f"{name}_seconds", np.inf))
    np.savez(target, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
