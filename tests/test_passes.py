import threading
import time

import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client
from distributed.diagnostics.plugin import SchedulerPlugin

import cubesep
from cubesep.cube.passes import ensemble_sum, summed_and_listed
from cubesep.pipeline.cluster import ForgetFinishedCalls
from tests.helpers import cluster_in_process, most_bytes_held

THREADS = 12
ALL_RUNNING = threading.Barrier(THREADS)


def doubled_and_first(sky):
    return 2 * sky, sky[0, 0]


@pytest.mark.parametrize("rows", [1, 5, 16, 90])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, float])
def test_a_sum_is_a_plain_loop_to_the_bit_however_its_terms_are_stored(rows, dtype):
    skies = np.random.default_rng(8).random((90, 2, 50)).astype(dtype)
    total, listed = summed_and_listed(doubled_and_first, da.from_array(skies, (rows, -1, -1))).compute()
    assert total.dtype == dtype
    np.testing.assert_array_equal(
        total, sum(2 * sky.astype(np.result_type(dtype, float)) for sky in skies).astype(dtype)
    )
    np.testing.assert_array_equal(listed, skies[:, 0, 0])


def one_is_slow(block, block_id=None):
    time.sleep(2 * (block_id[0] == 40))
    return block


def test_a_sum_holds_little_while_one_term_is_late(client):
    ones = da.ones((400, 1, 20_000), chunks=(1, -1, -1))
    total, found = ensemble_sum(ones.map_blocks(one_is_slow, meta=ones)), []
    threads = sum(client.nthreads().values())
    assert most_bytes_held(client, lambda: found.append(total.compute())) <= (4 * threads + 8) * ones[0].nbytes
    np.testing.assert_array_equal(found[0], np.full((1, 20_000), 400))


def with_all_the_others(block):
    ALL_RUNNING.wait(30)
    return block


def test_a_sum_keeps_every_thread_of_a_larger_cluster_busy():
    ones = da.ones((5 * THREADS, 1, 3), chunks=(1, -1, -1))
    with cluster_in_process(n_workers=1, threads_per_worker=THREADS) as cluster, Client(cluster):
        total = ensemble_sum(ones.map_blocks(with_all_the_others, meta=ones)).compute()
    np.testing.assert_array_equal(total, np.full((1, 3), 5 * THREADS))


def test_workers_keep_no_more_calls_in_a_longer_campaign(tmp_path):
    def most_calls(count):
        kept = [0]

        class Watch(SchedulerPlugin):
            def transition(self, *_, **__):
                kept.append(sum(task.run_spec is not None for task in cluster.workers[0].state.tasks.values()))

        recipe = {
            "instrument": "wmap9",
            "simulate": {"nside": 8, "beam_scale": 20, "realizations": count, "splits": []},
            "methods": ["hilc", "ilc"],
            "analyses": ["one_point"],
            "report": False,
        }
        cubesep.run(recipe, store=tmp_path / str(count), sky_only=True, quiet=True)
        cluster.scheduler.add_plugin(Watch(), name="tasks")
        cubesep.run(recipe, store=tmp_path / str(count), quiet=True)
        cluster.scheduler.remove_plugin("tasks")
        return max(kept)

    with (
        cluster_in_process(n_workers=1, threads_per_worker=1, plugins=[ForgetFinishedCalls()]) as cluster,
        Client(cluster),
    ):
        assert most_calls(480) < 1.5 * most_calls(96)
