"""The result of a test of linear combinations, and its table."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eigenfit._data import Labels
from eigenfit._data.frames import make_frame
from eigenfit._data.levels import Levels
from eigenfit._data.options import check_share
from eigenfit._engine.backend import Native
from eigenfit._models.hints import A
from eigenfit._models.report import Report, p_statement
from eigenfit._models.result import Record, scoped_property, static, unwrapped

from .moderation import adjusted, adjusted_in_family
from .tables import Columns, by_significance
from .tukey import tukey_multipliers, tukey_pvalues


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contrast(Record[A]):
    """A test of r linear combinations. With m responses, each array has a last axis for them.

    A combination that the data cannot estimate is NaN, and so is the joint test.
    """

    estimate: A
    """(..., r): each combination, less the value that it is tested against."""
    stderr: A
    """Of each `estimate`."""
    fvalue: Native
    """Of the joint test."""
    pvalue: Native
    """Of the joint test."""
    df_resid: Native
    """The second degrees of freedom of the F distribution."""
    df_tested: int = static()
    """The combinations that are independent."""
    names: tuple[str, ...] = static()
    """Of the combinations."""
    _is_grouped: bool = static(False)
    """Whether its batch is the groups of `by`."""
    _keys: Levels | None = static(None)
    """What labels the combinations in a table, if not their names."""
    _compared: int = static(0)
    """If they are the differences among some means: how many means."""

    @property
    def df(self) -> tuple[int, Native]:
        """Of the F distribution."""
        return self.df_tested, self.df_resid

    @property
    def _has_responses(self) -> bool:
        return bool(self.pvalue.ndim > self.ok.ndim)

    @scoped_property
    def adjusted_pvalue(self) -> Native:
        """The false discovery rate at each p-value, among all the responses or else groups.

        From `pairwise`, it is that of `table` for each difference.
        """
        if self._compared:
            backend = self._backend
            rates: Any = self.to("numpy")._numbers(None)["adjusted_pvalue"]
            rates = backend.from_numpy(rates.reshape(self.estimate.shape), backend.widest_float)
            return backend.refusing_gradient(rates, self.estimate, "p-values")
        pvalues = self.pvalue if self._has_responses else self.pvalue[..., None]
        rates = adjusted_in_family(pvalues, self._is_grouped)
        return rates if self._has_responses else rates[..., 0]

    def table(self, level: float = 0.95) -> Any:
        """A frame with each combination's estimate, error, t test and confidence limits.

        For several responses or groups it is ranked, and `adjusted_pvalue` is the false discovery
        rate among them. For pairs that is Tukey's p-value, or with several responses the rate at
        Tukey's p-values, and the limits cover all the pairs together.
        """
        keys, columns = self.to("numpy")._columns(level)
        return make_frame(keys, columns, self.labels.library)

    def summary(self) -> Report:
        """The table and the joint test, as text that a notebook shows as HTML."""
        test = self._single("summary()")
        keys, columns = test._columns(0.95)
        cells = [*([*map(str, labels)] for labels in keys.values()), *columns.values()]
        return Report.of(self._title, test._notes(), [*keys, *columns], cells)

    @property
    def _title(self) -> str:
        return "Differences of means" if self._compared else "Wald test"

    @property
    def _is_family(self) -> bool:
        """Whether each combination is one of many like tests."""
        is_many = self._has_responses and self.pvalue.shape[-1] > 1
        return is_many or (self._is_grouped and not self._compared)

    def _notes(self) -> list[str]:
        notes = []
        if not self._has_responses:
            test = f"F({self.df_tested}, {self.df_resid:.10g}) = {self.fvalue:.6g}"
            notes.append(f"{test}, {p_statement(self.pvalue)}")
        elif self.df_tested > 1:
            notes.append("Each response's joint test is in fvalue and pvalue")
        if self._compared:
            notes.append(f"Adjusted p-values and limits allow for {self._compared} means (Tukey)")
        if np.isnan(self.fvalue).any():
            notes.append("NaN: the data cannot estimate a combination, or its standard error")
        return notes

    def _numbers(self, level: float | None) -> Columns:
        """On the host: each (members, r, m). Without a `level` there are no limits."""
        from scipy.special import stdtr, stdtrit

        shape = (self.ok.size, len(self.names), -1)
        estimate, stderr = (np.reshape(part, shape) for part in (self.estimate, self.stderr))
        df = np.reshape(np.asarray(self.df_resid, float), (self.ok.size, 1, -1))
        df = np.where(df > 0, df, np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = estimate / stderr
        p = 2 * stdtr(df, -abs(t))
        columns = {"estimate": estimate, "stderr": stderr, "tvalue": t, "pvalue": p}
        if self._compared:
            columns["adjusted_pvalue"] = p = tukey_pvalues(t, self._compared, df)
        if self._is_family:
            columns["adjusted_pvalue"] = adjusted(p, -1 if p.shape[-1] > 1 else 0)
        if level is None:
            return columns
        multiplier = -stdtrit(df, (1 - check_share("level", level)) / 2)
        if self._compared:
            multiplier = tukey_multipliers(level, self._compared, df)
        half_width = multiplier.astype(stderr.dtype) * stderr
        return columns | {"ci_low": estimate - half_width, "ci_high": estimate + half_width}

    def _columns(self, level: float) -> tuple[Columns, Columns]:
        """The labels and the numbers of a row for each member, response and combination."""
        numbers = self._numbers(level)
        members, r, m = numbers["estimate"].shape
        keys = self._member_keys(m * r)
        inner = {}
        if self._has_responses:
            responses = self.labels.responses or [f"y{i}" for i in range(m)]
            inner["response"] = np.tile(np.array(responses, object).repeat(r), members)
        own = self._keys or Levels(("hypothesis",), (np.array(self.names, object),))
        if r > 1 or self._keys is not None or not (keys or inner):
            for name, labels in zip(own.titles(""), own.columns, strict=True):
                inner[name + "_" * (name in inner)] = np.tile(labels, members * m)
        keys = {name + "_" * (name in inner): labels for name, labels in keys.items()} | inner
        columns = {name: values.mT.ravel() for name, values in numbers.items()}
        return by_significance(keys, columns) if self._is_family else (keys, columns)

    def _across_responses(self, labels: Labels) -> Self:
        """From that of a batch whose members are the responses."""
        return replace(
            self,
            estimate=self.estimate.mT,
            stderr=self.stderr.mT,
            ok=unwrapped(self._backend.xp.any(self.ok)),
            labels=labels,
            _is_grouped=False,
        )

    def _unlabelled(self) -> Self:
        return replace(Record._unlabelled(self), _is_grouped=False)

    def _cast(self, bits: int) -> Self:
        """P-values stay in the widest float."""
        others = Record._cast(replace(self, pvalue=None), bits)
        return replace(others, pvalue=self.pvalue)

    def _repr(self) -> str:
        is_plain = not self.ok.ndim and self._backend.is_concrete(self.ok)
        return self.summary() if is_plain else self._described(f"df={self.df_tested}", str)
