import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import fx
from fx.linalg.moments import Moments
from fx.runtime import arrays, parallel


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr("fx.runtime.parallel.count_available_cores", lambda: 4)
    original_count = torch.get_num_threads()
    with threadpool_limits(4):  # With 1 thread, a leaked limit of 1 would be undetectable.
        torch.set_num_threads(4)
        yield
    torch.set_num_threads(original_count)


def get_thread_counts():
    return [torch.get_num_threads(), *(library["num_threads"] for library in threadpool_info())]


def raise_in_consumer(*args, **kwargs):
    raise RuntimeError(f"the consumer has {torch.get_num_threads()} thread")


@pytest.mark.parametrize(
    ("method", "owner", "consumer_name"),
    [("transform", arrays, "allocate_rows"), ("fit", Moments, "merge")],
)
def test_thread_counts_are_restored_after_consumer_error(
    method, owner, consumer_name, four_threads, rng, monkeypatch
):
    x = rng.random((200_000, 20), np.float32)
    pca, expected = fx.PCA(2, device="cpu").fit(x[:10]), get_thread_counts()
    monkeypatch.setattr(owner, consumer_name, raise_in_consumer)
    with pytest.raises(RuntimeError, match="has 1 thread") as error:
        getattr(pca, method)(x)
    assert error.tb is not None  # The traceback keeps the consumer's frames alive.
    assert get_thread_counts() == expected


def test_parallel_map_preserves_order_bounds_prefetch_and_restores_threads(four_threads):
    consumed_items = []
    items = (consumed_items.append(item) or item for item in range(999))
    quotients = parallel.parallel_map(lambda item: 60 // (6 - item), items)
    assert [next(quotients) for _ in range(3)] == [10, 12, 15]
    assert len(consumed_items) <= 3 + 4 + 1  # results, workers and prefetch
    with pytest.raises(ZeroDivisionError):
        list(quotients)
    assert torch.get_num_threads() == 4


def test_per_rank_worker_count_divides_cores_among_local_processes(monkeypatch):
    monkeypatch.setattr("fx.runtime.parallel.count_available_cores", lambda: 12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert parallel.get_worker_count() == 1
    assert parallel.get_worker_count(per_rank=True) == 3
