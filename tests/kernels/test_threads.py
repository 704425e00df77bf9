import pytest
from joblib import cpu_count
from support.processes import run_python
from threadpoolctl import threadpool_info, threadpool_limits

from fieldwise.kernels.threads import (
    limit_blas_threads,
    map_in_order,
    resolve_n_jobs,
    run_all,
    split_range,
)


@pytest.mark.parametrize(("limit", "expected"), [("1", 1), ("1,4", 1), ("", cpu_count())])
def test_the_default_thread_count_honours_openmps_limit(monkeypatch, limit, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert resolve_n_jobs(None) == expected


def test_negative_counts_go_back_from_the_cores():
    assert [resolve_n_jobs(n_jobs) for n_jobs in (3, -1, -1000)] == [3, cpu_count(), 1]


@pytest.mark.parametrize("n_threads", [1, 3])
def test_results_come_in_order_and_errors_reach_the_caller(n_threads):
    assert run_all(abs, range(0, -20, -1), n_threads) == list(range(20))
    with pytest.raises(ZeroDivisionError):
        run_all(lambda number: 1 / number, [2, 1, 0], n_threads)


def test_chunks_cover_the_range_once():
    assert split_range(5, 2) == [(0, 2), (2, 4), (4, 5)]
    assert split_range(2, 0) == [(0, 1), (1, 2)]
    assert split_range(0, 2) == []


def test_a_lazy_map_keeps_the_order_and_reads_only_a_few_items_ahead():
    items = iter(range(0, -20, -1))
    results = map_in_order(abs, items, n_threads=2, ahead=3)
    assert (next(results), next(items)) == (0, -4)
    assert list(results) == [1, 2, 3, *range(5, 20)]


def test_maps_stay_parallel_and_bounded_when_the_main_thread_ends_in_their_middle():
    script = """
        import threading, time
        from fieldwise.kernels.threads import map_in_order, run_all

        started, running, pair = threading.Event(), [], threading.Barrier(2)

        def count_running(item):
            started.set()
            running.append(item)
            time.sleep(0.01)
            n_running = len(running)
            running.remove(item)
            return n_running

        def work():
            print(set(map_in_order(count_running, range(30), n_threads=1)))
            threading.main_thread().join()
            print(sorted(run_all(lambda _: pair.wait(60), range(4), n_threads=2)))
            print(max(run_all(count_running, range(20), n_threads=2)) <= 2)
            try:
                run_all(lambda number: 1 / number, [2, 1, 0], n_threads=2)
            except ZeroDivisionError:
                print("raised")

        run_all(abs, range(4), n_threads=2)
        threading.Thread(target=work).start()
        started.wait()
    """
    process = run_python(script)
    assert process.stderr == ""
    assert process.stdout.splitlines() == ["{1}", "[0, 0, 1, 1]", "True", "raised"]


def test_overlapping_calls_give_blas_its_threads_back():
    def n_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2, "blas"):
        before = n_threads()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert n_threads() <= {1}
        assert n_threads() == before
