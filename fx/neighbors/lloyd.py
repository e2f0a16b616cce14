"""Lloyd's algorithm for k-means, shared by the index and `KMeans`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.linalg.matmul import sum_by_cluster
from fx.neighbors.exact import find_nearest_indices, find_nearest_point
from fx.runtime.memory import get_chunk_size, retry_on_oom
from fx.runtime.parallel import parallel_map

_CANDIDATE_COUNT = 30  # A row moves almost only to the centers that are nearest to its own.
_MIN_KERNEL_FLOPS = 1 << 24  # per iteration. For fewer, importing Numba costs more than it saves.
_MIN_TASK_FLOPS = 1 << 23
_MAX_TASK_COUNT = 16  # Independent of the core count, so that the rounding of sums is too.


@dataclass(frozen=True)
class Assignment:
    """Rows assigned to `centers`, with the totals from which the next centers follow."""

    centers: Tensor
    labels: Tensor
    sq_distances: Tensor  # from each row to its center
    sums: Tensor  # float64: the weighted sum of each cluster's rows
    sizes: Tensor  # float64: the total weight of each cluster
    inertia: float
    iteration_count: int = 1

    @property
    def means(self) -> Tensor:
        """The float64 mean of each cluster, or the center of an empty one."""
        sizes = self.sizes[:, None]
        return torch.where(sizes > 0, self.sums / sizes, self.centers)


@dataclass(frozen=True)
class WeightedRows:
    """Contiguous rows `x` and their float64 `weights`. `use_kernel` requires the CPU."""

    x: Tensor
    weights: Tensor
    use_kernel: bool = False

    @classmethod
    def from_tensor(
        cls, x: Tensor, center_count: int, weights: Tensor | None = None
    ) -> "WeightedRows":
        """Use the kernel if it pays for `center_count` centers. The default `weights` are 1."""
        weights = torch.from_numpy(np.ones(len(x))) if weights is None else weights
        use_kernel = x.is_cpu and x.numel() * center_count >= _MIN_KERNEL_FLOPS
        return cls(x.contiguous(), weights.to(x.device), use_kernel)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, span: slice) -> "WeightedRows":
        return WeightedRows(self.x[span], self.weights[span], self.use_kernel)

    def assign(self, centers: Tensor, labels: Tensor | None = None) -> Assignment:
        """Assign each row to its nearest center.

        With the previous `labels`, the kernel searches only the centers near a row's previous one.
        """
        centers = centers.to(self.x.dtype).contiguous()
        if self.use_kernel:
            return self._assign_with_kernel(centers, labels)
        chunk_size = get_chunk_size(len(centers) + self.x.shape[1], self.x.device)

        def assign_chunk(span: slice) -> Assignment:
            x, weights = self.x[span], self.weights[span]
            labels, sq_distances = find_nearest_point(centers, x)
            # Residuals are small, so that their sums are precise in the dtype of `x`.
            terms = F.pad(x - centers[labels], (0, 1), value=1).mul_(weights[:, None].to(x.dtype))
            totals = sum_by_cluster(terms, labels, len(centers))[0].double()
            totals[:, :-1] += totals[:, -1:] * centers
            return _make_assignment(centers, labels, sq_distances, totals, weights)

        spans = ((min(chunk_size, len(self) - i), i) for i in range(0, len(self), chunk_size))
        return _merge_assignments([a for span in spans for a in retry_on_oom(assign_chunk, *span)])

    def sum_clusters(self, span: slice, centers: np.ndarray) -> np.ndarray:
        """Return the sums and, in the last column, the sizes of the clusters of a few rows."""
        if not self.use_kernel or len(centers) > 2 * _CANDIDATE_COUNT:
            assignment = self[span].assign(torch.from_numpy(centers).to(self.x.device))
            return torch.cat([assignment.sums, assignment.sizes[:, None]], dim=1).cpu().numpy()
        from fx.neighbors.lloyd_kernels import assign_rows

        # In NumPy, because torch's overhead would be twice the kernel's time.
        x, weights = self.x.numpy()[span], self.weights.numpy()[span]
        totals, candidates = np.zeros((len(centers), x.shape[1] + 1)), np.arange(len(centers))[None]
        outputs = np.zeros(len(x), np.int64), np.empty(len(x), x.dtype), totals
        assign_rows(x, weights, centers.astype(x.dtype), candidates, *outputs)
        return totals

    def run_lloyd(self, centers: Tensor, max_iter: int, tol: float = 0) -> Assignment:
        """Run `iterate_lloyd` on these rows, with approximate assignments before the last one."""
        can_prune = self.use_kernel and len(centers) > 2 * _CANDIDATE_COUNT

        def assign_next(assignment: Assignment, is_exact: bool) -> Assignment:
            centers = assignment.means
            if len(empty_indices := (assignment.sizes == 0).nonzero()[:, 0]):
                farthest_rows = assignment.sq_distances.topk(len(empty_indices)).indices
                centers[empty_indices], is_exact = self.x[farthest_rows].double(), True
            return self.assign(centers, None if is_exact else assignment.labels)

        assignment = self.assign(centers)
        if can_prune and max_iter > 2 and not _has_converged(assignment, tol):
            assignment = iterate_lloyd(
                assignment, lambda a: assign_next(a, False), max_iter - 1, tol
            )
            count = assignment.iteration_count + 1
            assignment = replace(assign_next(assignment, True), iteration_count=count)
        return iterate_lloyd(assignment, lambda a: assign_next(a, True), max_iter, tol)

    def _assign_with_kernel(self, centers: Tensor, labels: Tensor | None) -> Assignment:
        from fx.neighbors.lloyd_kernels import assign_rows

        center_count = len(centers)
        if center_count <= 2 * _CANDIDATE_COUNT:
            candidates, new_labels = np.arange(center_count)[None], np.zeros(len(self), np.int64)
        elif labels is not None:
            points = centers - centers[0]
            points = (points / points.abs().max().clamp_(min=1e-30)).float()
            candidates = find_nearest_indices(points, points, _CANDIDATE_COUNT).contiguous().numpy()
            new_labels = labels.numpy().copy()
        else:
            candidates = np.arange(center_count).reshape(-1, 1)
            new_labels = find_nearest_point(centers, self.x, use_kernel=True)[0].numpy().copy()
        sq_distances = self.x.new_empty(len(self))
        arrays = self.x.numpy(), self.weights.numpy(), new_labels, sq_distances.numpy()

        def assign_task(index: int) -> np.ndarray:
            x, weights, labels, sq_distances = (
                a[index * size : (index + 1) * size] for a in arrays
            )
            totals = np.zeros((center_count, x.shape[1] + 1))
            assign_rows(x, weights, centers.numpy(), candidates, labels, sq_distances, totals)
            return totals

        task_count = self.x.numel() * (candidates.shape[1] + 4) // _MIN_TASK_FLOPS
        task_count = max(1, min(task_count, _MAX_TASK_COUNT, len(self) // center_count // 8))
        size = -(-len(self) // task_count)
        totals = (
            sum(parallel_map(assign_task, range(task_count))) if task_count > 1 else assign_task(0)
        )
        labels = torch.from_numpy(new_labels)
        return _make_assignment(
            centers, labels, sq_distances, torch.as_tensor(totals), self.weights
        )


def iterate_lloyd(
    assignment: Assignment,
    assign_next: Callable[[Assignment], Assignment],
    max_iter: int,
    tol: float,
) -> Assignment:
    """Call `assign_next` until an update of the centers gains at most `tol` of the inertia."""
    previous_inertia = math.inf
    # Rounding can keep the centers moving after the inertia has stopped decreasing.
    while assignment.iteration_count < max_iter and assignment.inertia < previous_inertia:
        if _has_converged(assignment, tol):
            break
        previous_inertia, count = assignment.inertia, assignment.iteration_count + 1
        assignment = replace(assign_next(assignment), iteration_count=count)
    return assignment


def _merge_assignments(assignments: list[Assignment]) -> Assignment:
    """Concatenate the `assignments` of consecutive rows to the same centers."""
    if len(assignments) == 1:
        return assignments[0]
    return Assignment(
        assignments[0].centers,
        torch.cat([assignment.labels for assignment in assignments]),
        torch.cat([assignment.sq_distances for assignment in assignments]),
        torch.stack([assignment.sums for assignment in assignments]).sum(dim=0),
        torch.stack([assignment.sizes for assignment in assignments]).sum(dim=0),
        sum(assignment.inertia for assignment in assignments),
    )


def _has_converged(assignment: Assignment, tol: float) -> bool:
    shifts = (assignment.means.to(assignment.centers.dtype) - assignment.centers).square_()
    gain = float((shifts.sum(dim=1) * assignment.sizes).sum())
    return gain <= tol * assignment.inertia and bool(assignment.sizes.all())


def _make_assignment(
    centers: Tensor, labels: Tensor, sq_distances: Tensor, totals: Tensor, weights: Tensor
) -> Assignment:
    if weights.is_cpu:  # torch would start its threads, which keep spinning.
        inertia = np.einsum("i,i", sq_distances.numpy(), weights.numpy())
    else:
        inertia = (sq_distances * weights).sum()
    return Assignment(centers, labels, sq_distances, totals[:, :-1], totals[:, -1], float(inertia))
