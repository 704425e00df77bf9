import pytest
from joblib import cpu_count

from fieldwise.kernels.threads import resolve_n_jobs, run_all, split_range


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


def test_spans_cover_the_range_once():
    assert split_range(5, 2) == [(0, 2), (2, 4), (4, 5)]
    assert split_range(2, 0) == [(0, 1), (1, 2)]
    assert split_range(0, 2) == []
