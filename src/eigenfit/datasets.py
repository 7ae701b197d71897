"""Example data: crickets that ship with the package, two public tables, and a simulator."""

import csv
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

__all__ = [
    "Crickets",
    "Expression",
    "Penguins",
    "load_crickets",
    "load_penguins",
    "load_spellman",
    "simulate_spellman",
]

BASE_URL = (
    "https://raw.githubusercontent.com/amsaparov/portfolio/"
    "d4f43f4f4a2b378ef2da2a06bc68faa5919e1e49/"
)
SHA256 = {
    "Spellman.csv": "40544eefe595b6f25ab70fb4b4318dc3396422312b88e2863919fac6297ae9a2",
    "Macaroni_Penguins_Green.csv": (
        "2739be3936681d3301a575099ad42d77b8d7f767680564d54275b4b5851fa17a"
    ),
}
# The simulator's factors fall off as 1 / sqrt(j), over noise, much as the real table's do.
SIMULATED_FACTORS = 12
SIMULATED_SIGNAL = 0.21
SIMULATED_NOISE = 0.2


class Crickets(NamedTuple):
    chirps: np.ndarray
    """Per second."""
    temperature: np.ndarray
    """In °F."""


class Penguins(NamedTuple):
    heart_rate: np.ndarray
    vo2: np.ndarray
    """Oxygen uptake per unit of body mass."""
    bird: np.ndarray
    group: np.ndarray


class Expression(NamedTuple):
    expression: np.ndarray
    """A row for each time and a column for each gene."""
    time: np.ndarray
    """In minutes."""
    genes: tuple[str, ...]


def load_crickets() -> Crickets:
    """G. W. Pierce's 15 measurements of the striped ground cricket.

    Returns
    -------
    Crickets
        `chirps` per second, and `temperature` in °F.

    Examples
    --------
    >>> chirps, temperature = load_crickets()
    >>> print(len(chirps), temperature.max())
    15 93.3
    """
    # fmt: off
    return Crickets(
        np.array([20.0, 16.0, 19.8, 18.4, 17.1, 15.5, 14.7, 17.1, 15.4, 16.2, 15.0, 17.2, 16.0,
                  17.0, 14.4]),
        np.array([88.6, 71.6, 93.3, 84.3, 80.6, 75.2, 69.7, 82.0, 69.4, 83.3, 79.6, 82.6, 80.6,
                  83.5, 76.3]),
    )
    # fmt: on


def _locate(name: str, download: bool) -> Path:
    folder = os.environ.get("EIGENFIT_DATA")
    if folder and (path := Path(folder) / name).is_file():
        return path
    if not download:
        where = f"in EIGENFIT_DATA ({folder})" if folder else "here, and EIGENFIT_DATA is not set"
        raise FileNotFoundError(
            f"{name} is not {where}. Set that variable to a folder that holds it, or fetch it "
            "with download=True (for the demo: --download)."
        )
    try:
        import pooch
    except ImportError as error:
        raise ImportError("Downloading needs pooch: pip install pooch.") from error
    cache = pooch.os_cache("eigenfit")
    return Path(pooch.retrieve(BASE_URL + name, f"sha256:{SHA256[name]}", fname=name, path=cache))


def _read(name: str, download: bool) -> tuple[list[str], np.ndarray]:
    with _locate(name, download).open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return header, np.array(rows)


def load_penguins(*, download: bool = False) -> Penguins:
    """307 treadmill measurements of 24 macaroni penguins, by J. A. Green (Birmingham, 2001).

    Parameters
    ----------
    download : bool
        Whether to fetch and cache the file if it is not in the folder that `EIGENFIT_DATA` names.
        It comes from GitHub (`amsaparov/portfolio`), and its SHA-256 is checked.

    Returns
    -------
    Penguins
        `heart_rate`, `vo2`, `bird` and `group`, from `Macaroni_Penguins_Green.csv`.

    Examples
    --------
    >>> penguins = load_penguins()
    >>> print(len(penguins.vo2), len(set(penguins.bird)))
    307 24
    """
    group, bird, heart_rate, vo2 = _read("Macaroni_Penguins_Green.csv", download)[1].T
    return Penguins(heart_rate.astype(float), vo2.astype(float), bird, group)


def load_spellman(*, download: bool = False) -> Expression:
    """4381 yeast genes at 23 times: Spellman et al. (1998), processed by Reshef et al. (2011).

    Parameters
    ----------
    download : bool
        Whether to fetch and cache the file if it is not in the folder that `EIGENFIT_DATA` names.
        It comes from GitHub (`amsaparov/portfolio`), and its SHA-256 is checked.

    Returns
    -------
    Expression
        `expression`, with a row for each `time` and a column for each of the `genes`, from
        `Spellman.csv`.

    References
    ----------
    Spellman et al. (1998). Comprehensive identification of cell cycle-regulated genes of the yeast
    Saccharomyces cerevisiae by microarray hybridization. Molecular Biology of the Cell 9,
    3273–3297.

    Examples
    --------
    >>> yeast = load_spellman()
    >>> print(yeast.expression.shape, yeast.time[:3])
    (23, 4381) [40. 50. 60.]
    """
    header, cells = _read("Spellman.csv", download)
    return Expression(cells[:, 1:].astype(float), cells[:, 0].astype(float), tuple(header[1:]))


def simulate_spellman(n_samples: int = 23, n_genes: int = 4381, *, seed: int = 0) -> Expression:
    """A made-up table of any size with a spectrum like Spellman's: periodic factors and noise.

    Parameters
    ----------
    n_samples : int
        How many times.
    n_genes : int
        How many genes.
    seed : int
        Of the random numbers.

    Returns
    -------
    Expression
        As from `load_spellman`.

    Examples
    --------
    >>> simulate_spellman(50, 200).expression.shape
    (50, 200)
    """
    if n_samples < 1 or n_genes < 1:
        raise ValueError(f"A table of {n_samples} × {n_genes} is empty. Ask for at least 1 × 1.")
    generator = np.random.default_rng(seed)
    time = 40.0 + 10.0 * np.arange(n_samples)
    order = np.arange(1, SIMULATED_FACTORS + 1)
    cycles = np.outer(np.arange(n_samples) + 0.5, order) / n_samples
    factors = np.sqrt(2 / order) * np.cos(np.pi * cycles)
    expression = SIMULATED_NOISE * generator.standard_normal((n_samples, n_genes))
    expression += SIMULATED_SIGNAL * factors @ generator.standard_normal((len(order), n_genes))
    return Expression(expression, time, tuple(f"sim{j}" for j in range(n_genes)))
