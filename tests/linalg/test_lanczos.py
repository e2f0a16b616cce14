import numpy as np
import pytest
import torch

from fx.linalg.lanczos import run_lanczos

MATRIX_SIZE = 500
SPECTRA = {
    "slow decay": 1 / np.arange(1, MATRIX_SIZE + 1) ** 0.1,
    "ten orders of magnitude": np.r_[np.logspace(0, -10, 40), np.full(MATRIX_SIZE - 40, 1e-11)],
    "multiplicity above the block size": np.repeat([5.0, 1.0], MATRIX_SIZE // 2),
    "repeats above a tail": np.r_[np.full(35, 2.0), np.linspace(1, 0, MATRIX_SIZE - 35)],
    "rank 3": np.r_[3.0, 2.0, 1.0, np.zeros(MATRIX_SIZE - 3)],
    "zero": np.zeros(MATRIX_SIZE),
}


@pytest.mark.parametrize("is_rotated", [True, False])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_lanczos_recovers_known_spectrum(spectrum, is_rotated, rng):
    rotation = (
        np.linalg.qr(rng.normal(size=(MATRIX_SIZE, MATRIX_SIZE)))[0]
        if is_rotated
        else np.eye(MATRIX_SIZE)
    )
    matrix = torch.tensor(rotation * spectrum @ rotation.T)
    eigenvalues, eigenvectors = run_lanczos(
        lambda block: block @ matrix, MATRIX_SIZE, 40, matrix.device
    )
    np.testing.assert_allclose(eigenvalues, spectrum[:40], rtol=1e-4, atol=1e-14)
    np.testing.assert_allclose(eigenvectors @ eigenvectors.T, np.eye(40), atol=1e-9)
    np.testing.assert_allclose(
        eigenvectors @ matrix, eigenvalues[:, None] * eigenvectors, atol=1e-5
    )
