"""The real tables, shapes drawn at random, and the forms in which users hold them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import eigenfit as ef
from eigenfit._engine.backend import cached_property

from . import references

# The contract for float32 coefficients ends at this condition number.
FLOAT32_CONDITION = 1e4
TILED_ROWS = 50_000
# A wide table is tiled to fewer rows, so that no race takes the suite's whole time.
TILED_VALUES = 2_000_000
OF_SKLEARN = ("iris", "wine", "diabetes", "breast_cancer", "digits")
OF_STATSMODELS = ("longley", "stackloss", "grunfeld", "fair", "randhie", "star98")
# These take no part in tuning, so that they show whether it carries over.
HELD_OUT = ("anes96", "ccard", "committee", "copper", "macrodata", "scotland", "statecrime")


@dataclass(frozen=True)
class Table:
    name: str
    x: np.ndarray
    y: np.ndarray
    is_frame: bool = False

    @property
    def shape(self):
        return self.x.shape

    @property
    def is_tall(self):
        """With enough rows for standard errors."""
        return len(self.x) > self.x.shape[1] + 5

    @property
    def form(self):
        return f"{self.x.dtype} {'frame' if self.is_frame else 'array'}"

    def in_form(self, dtype, is_frame):
        return Table(self.name, self.x.astype(dtype), self.y.astype(dtype), is_frame)

    def tiled(self):
        """As often as fits, or `None` if it would still have few rows for each column."""
        copies = min(TILED_ROWS // len(self.x), TILED_VALUES // self.x.size)
        if copies < 2 or copies * len(self.x) < 4 * self.x.shape[1]:
            return None
        return replace(self, x=np.tile(self.x, (copies, 1)), y=np.tile(self.y, copies))

    @cached_property
    def given(self):
        """x and y as they are passed."""
        if not self.is_frame:
            return self.x, self.y
        names = [f"x{j}" for j in range(self.x.shape[1])]
        return pd.DataFrame(self.x, columns=names), pd.Series(self.y, name="y")

    @cached_property
    def exact(self):
        """The same values in float64."""
        return self.x.astype(float), self.y.astype(float)

    @cached_property
    def is_beyond_float32(self):
        """Whether float32's rounding decides its regression, which then has no answer to check."""
        if self.x.dtype != np.float32:
            return False
        rows, columns = self.shape
        condition = references.condition if rows > columns else references.wide_condition
        return bool(FLOAT32_CONDITION < condition(self.exact[0]) < 1 / references.NULL)

    @cached_property
    def weights(self):
        return 1.0 + np.arange(len(self.x)) % 3

    @cached_property
    def groups(self):
        """Runs of consecutive rows."""
        rows = len(self.x)
        return np.arange(rows) * max(4, int(rows**0.5)) // rows


def _of_statsmodels(name):
    import statsmodels.api as sm

    frame = getattr(sm.datasets, name).load_pandas()
    numbers = frame.data.select_dtypes("number").dropna()
    names = getattr(frame, "endog_name", None) or numbers.columns[-1]
    names = [names] if isinstance(names, str) else list(names)
    return numbers.drop(columns=names).to_numpy(), numbers[names[0]].to_numpy()


def _of_our_folder():
    if not (folder := os.environ.get("EIGENFIT_DATA")):
        return
    meats, gasoline = (
        pd.read_csv(Path(folder, f"{n}.csv")).to_numpy() for n in ("meats", "gasoline")
    )
    yield "meats", meats[:, :100], meats[:, 101]
    yield "gasoline", gasoline[:, 1:], gasoline[:, 0]
    penguins = ef.datasets.load_penguins()
    yield "penguins", penguins.heart_rate[:, None], penguins.vo2
    spellman = ef.datasets.load_spellman()
    yield "Spellman", spellman.expression, spellman.time


def real_tables(held_out):
    from sklearn import datasets

    found = [(name, *_of_statsmodels(name)) for name in (HELD_OUT if held_out else OF_STATSMODELS)]
    if not held_out:
        found += [(n, *getattr(datasets, f"load_{n}")(return_X_y=True)) for n in OF_SKLEARN]
        found += _of_our_folder()
    return [Table(name, np.ascontiguousarray(x, float), y.astype(float)) for name, x, y in found]


def simulated(rng, rows, columns):
    """A few factors and noise, in mixed units and with offsets."""
    factors = max(1, min(rows, columns, 40) // 4)
    x = rng.standard_normal((rows, factors)) @ rng.standard_normal((factors, columns))
    x += rng.standard_normal((rows, columns))
    y = x @ rng.standard_normal(columns) / columns**0.5 + rng.standard_normal(rows)
    x = (x + rng.uniform(-3, 3, columns)) * 10 ** rng.uniform(-0.5, 0.5, columns)
    return Table(f"random {rows} × {columns}", x, y)


def random_tables(seed, count):
    rng = np.random.default_rng(seed)
    tables = []
    while len(tables) < count:
        rows, columns = (int(np.exp(rng.uniform(*np.log(ends)))) for ends in ((30, 1e5), (2, 1500)))
        if rows * columns * min(rows, columns) <= 2e8:
            tables.append(simulated(rng, rows, columns))
    return tables
