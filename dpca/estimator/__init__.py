"""The pipeline as a scikit-learn transformer."""

from __future__ import annotations

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from dpca.blas import one_blas_thread
from dpca.engine import Passes
from dpca.errors import InputError
from dpca.estimator.inputs import (
    along_rows,
    every_column,
    is_matrix,
    is_numbered,
    is_plain,
    is_stored,
)
from dpca.keywords import described
from dpca.linalg import Array, orient
from dpca.model import Model, likelihood, transform
from dpca.model.export.sklearn import fitted_attributes
from dpca.model.steps import steps_for
from dpca.runs.fit import Fitter
from dpca.runs.job import reading
from dpca.settings import FitSettings, ReadSettings
from dpca.solvers import Statistics, add_rows, with_sample
from dpca.sources import ExpectedSchema, Features, Source, open_source

_FITTED = (
    *("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"),
    *("mean_", "scale_", "noise_variance_", "n_components_", "n_samples_"),
)
_OWN_NAMES = r"(?:(?<=`)|(?<=Setting ))(?:components|threshold)\b"
"""A message names these settings where the estimator has `n_components`."""
_finishing = threading.RLock()


class PCA(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """This estimator does exact PCA of any source that dpca reads, in memory or out of core.

    `n_components` is a count, a fraction of the variance to retain, "mle" for Minka's estimate, or
    None for all. `min_eigenvalue` or `recall` takes its place. `random_state` has no effect, since
    every fit is repeatable. The fitted attributes are those of scikit-learn's PCA, with `scale_`,
    and `model_`, the `dpca.Model`.

    Example:
        >>> scores = dpca.PCA(0.95, standardize=True).fit_transform(frame)
    """

    n_features_in_: int
    _is_sparse = False
    _is_partial = True

    def __init__(
        self,
        n_components: float | str | None = 0.9,
        *,
        standardize: bool = False,
        whiten: bool = False,
        ddof: int = 1,
        solver: str = "auto",
        missing: str = "error",
        center: bool = True,
        cosine: bool = False,
        min_eigenvalue: float | None = None,
        recall: float | None = None,
        dtype: str | None = None,
        mask: Any = None,
        normalize_total: float | None = None,
        log1p: bool = False,
        categorical: str | Sequence[str | int] | None = None,
        feature_weights: Any = None,
        weights: str | None = None,
        fit_where: str | None = None,
        fit_rows: int | None = None,
        max_loss: float = 0.5,
        memory: int | str | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        random_state: object = None,
    ) -> None:
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.ddof = ddof
        self.solver = solver
        self.missing = missing
        self.center = center
        self.cosine = cosine
        self.min_eigenvalue = min_eigenvalue
        self.recall = recall
        self.dtype = dtype
        self.mask = mask
        self.normalize_total = normalize_total
        self.log1p = log1p
        self.categorical = categorical
        self.feature_weights = feature_weights
        self.weights = weights
        self.fit_where = fit_where
        self.fit_rows = fit_rows
        self.max_loss = max_loss
        self.memory = memory
        self.workers = workers
        self.scheduler = scheduler
        self.random_state = random_state

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Fit all the rows at once.

        Args:
            X: An array, a data frame, or any other source that `dpca.fit` takes.
            y: This is ignored.
            sample_weight: A weight for each row.
        """
        with self._reading(X, reset=True, least=2) as passes:
            weights = self._row_weights(sample_weight, X, passes.source.rows)
            rows = passes.source.rows if weights is None else int(np.count_nonzero(weights))
            settings = self._settings(rows)
            fitted = Fitter(passes, settings, weights=weights, sample_factor=1).fit()
            passes.guard.check()
        self._keep(X, fitted.statistics, None)
        return self._adopt(fitted.model)

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Add a batch of any size. The result is that of `fit` on all the batches so far.

        The estimator counts as fitted once they hold enough rows for `n_components`.

        Args:
            X: The batch, as for `fit`.
            y: This is ignored.
            sample_weight: A weight for each row of the batch.

        Example:
            >>> for batch in batches:
            ...     pca.partial_fit(batch)
        """
        before = getattr(self, "_statistics", None)
        now = self._preparation()
        if before is None and "model_" in self.__dict__:
            raise InputError(
                "This estimator was copied after fit, which leaves out what adding rows needs. "
                "Give the first rows to partial_fit too, or call fit on all of them."
            )
        earlier = getattr(self, "_prepared", now)
        if changed := [name for name in earlier | now if now.get(name) != earlier.get(name)]:
            raise InputError(
                f"{changed[0]} has changed since the earlier batches. Call fit instead."
            )
        with self._reading(X, reset=before is None, least=1) as passes:
            weights = self._row_weights(sample_weight, X, passes.source.rows)
            rows = passes.source.rows if weights is None else int(np.count_nonzero(weights))
            settings = self._settings(rows + (before.rows if before else 0))
            with one_blas_thread():
                statistics, finish = add_rows(passes, settings, before, weights)
        self._keep(X, statistics, finish)
        self.n_samples_seen_ = statistics.summary.count
        return self

    def transform(self, X: Any) -> Any:
        """Give the scores (n, k) of the rows `X` (n, d).

        They are a lazy Dask array if `X` is a path, a Dask collection or a stored array.

        Example:
            >>> scores = dpca.PCA(2).fit(x).transform(x)
        """
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        model = self._model
        if self._is_plain(X):
            rows = self._validated(X, reset=False, least=1)
            return transform.transform(model, rows, {"missing": self.missing})
        if isinstance(X, str | os.PathLike) or is_stored(X):
            source = open_source(X, ReadSettings(), model.schema.expected)
            return transform.lazy_scores(model, source, self.missing, model.dtype)
        options = {} if model.feature_names else every_column(X, is_fit=False)
        return transform.transform(model, X, {"missing": self.missing, **options})

    def inverse_transform(self, X: Any) -> Any:
        """Give the rows (n, d) that the scores `X` (n, k) stand for."""
        check_is_fitted(self)
        return transform.inverse_transform(self._model, X)

    def score_samples(self, X: Any) -> Array:
        """Give the log-likelihood (n,) of each row of `X` under probabilistic PCA."""
        check_is_fitted(self)
        rows = self._validated(X, reset=False, least=1) if self._is_plain(X) else X
        options = {} if self._model.feature_names else every_column(X, is_fit=False)
        found = self.model_.anomalies(rows, missing=self.missing, **options)
        t2, spe = (found[name].to_numpy(float) for name in ("t2", "spe"))
        return likelihood.log_likelihoods(self._model, t2, spe)

    def score(self, X: Any, y: object = None) -> float:
        """Give the mean of `score_samples` over the rows `X`. `y` is ignored."""
        return float(np.nanmean(self.score_samples(X)))

    def get_covariance(self) -> Array:
        """Give the covariance of the features under probabilistic PCA."""
        check_is_fitted(self)
        return likelihood.covariance(self._model)

    def get_precision(self) -> Array:
        """Give the inverse of `get_covariance`."""
        check_is_fitted(self)
        return likelihood.covariance(self._model, -1)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the scores: pc1, pc2 and so on. Any `input_features` must be those of the fit."""
        check_is_fitted(self)
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # checks those names
        return np.array(self._model.component_names, object)

    @contextmanager
    def _reading(self, X: Any, *, reset: bool, least: int) -> Iterator[Passes]:
        """Open `X`, which must have at `least` so many rows. With `reset`, its features are new."""
        if self._is_plain(X):
            opening = partial(self._open_plain, X, reset=reset, least=least)
        else:
            opening = partial(self._open, X, reset=reset)
        try:
            with reading(opening, FitSettings.parse(self._options())) as passes:
                yield passes
        except InputError as error:
            error.args = (re.sub(_OWN_NAMES, "n_components", str(error)),)
            raise

    def _open_plain(self, X: Any, *, reset: bool, least: int) -> Source:
        """Open an array or a flat frame by scikit-learn's rules."""
        values = self._validated(X, reset=reset, least=least)
        if not reset and issparse(values) != self._is_sparse:  # their samples must merge
            values = csr_array(values) if self._is_sparse else values.toarray()
        source = open_source(values, FitSettings.parse(self._options()))
        if reset:
            self._is_sparse = issparse(values)
            self._features = Features(source.features.shape, self._names())
            self.__dict__.pop("_expected", None)
        return replace(source, features=self._features)

    def _open(self, X: Any, *, reset: bool) -> Source:
        """Open any other source by dpca's rules."""
        options = every_column(X, is_fit=reset) if reset or not self._features.names else {}
        expected = None if reset else getattr(self, "_expected", ExpectedSchema(self._features))
        source = open_source(X, FitSettings.parse(self._options(), options), expected)
        if reset:
            self._remember_features(X, source, options.get("columns"))
        return replace(source, features=self._features)

    def _remember_features(self, X: Any, source: Source, columns: Sequence[str] | None) -> None:
        self._features = source.features
        self._expected = ExpectedSchema(
            source.features,
            mask=source.mask,
            unmasked=source.unmasked,
            has_totals=self.normalize_total is not None,
            is_logged=self.log1p,
        )
        names: Sequence[str] | None = source.features.names
        if source.auxiliary.taken:  # as they stand in a frame
            names = columns or (*(names or ()), *source.auxiliary.taken)
        self.n_features_in_ = len(source.unmasked or names or source.features)
        self.__dict__.pop("feature_names_in_", None)
        if names and not (is_numbered(X) or source.unmasked or isinstance(X, np.ndarray)):
            self.feature_names_in_ = np.array(names, object)

    def _is_plain(self, X: Any) -> bool:
        return not self._names_columns() and is_plain(X)

    def _names_columns(self) -> bool:
        """Tell whether a setting refers to columns, so that dpca must read them itself."""
        return any(
            given is not None
            for given in (self.categorical, self.weights, self.fit_where, self.mask)
        )

    def _row_weights(self, given: Any, X: Any, rows: int) -> Array | None:
        if given is None:
            return None
        if self.weights is not None:
            raise InputError("Give either weights or sample_weight, not both.")
        weights = np.asarray(along_rows(given, X), float)
        if weights.shape not in ((), (rows,)):
            raise InputError(f"sample_weight has shape {weights.shape}. Give ({rows},): one a row.")
        if not weights.any():
            raise InputError("All weights are zero. Give some rows a weight.")
        return np.broadcast_to(weights, rows)

    def _names(self) -> tuple[str, ...] | None:
        return tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _validated(self, X: Any, *, reset: bool, least: int) -> Any:
        """Check `X` as scikit-learn does, but keep its masks and its 64-bit integers whole."""
        if is_matrix(X, least=least) and "feature_names_in_" not in self.__dict__:
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == self.n_features_in_:
                return X
        # A value that is not finite shows in the products, at no cost.
        values = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse=True,
            ensure_all_finite=False,
            ensure_min_samples=least,
        )
        may_be_rounded = hasattr(X, "iloc") and values.dtype.kind == "f"
        if may_be_rounded and np.nanmax(np.abs(values), initial=0) > 2**53:
            return np.column_stack([column.to_numpy(np.longdouble) for _, column in X.items()])
        return X if np.ma.is_masked(X) else values

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return options | {"center": self.center and not self.cosine}

    def _settings(self, rows: int) -> FitSettings:
        """Give the settings for a fit of so many `rows`, with `n_components` in dpca's terms."""
        if self.recall is not None or self.min_eigenvalue is not None:
            return FitSettings.parse(self._options())
        wanted = self.n_components
        is_counted = not (self.fit_rows or self._names_columns())
        if isinstance(wanted, bool) or not (wanted in (None, "mle") or isinstance(wanted, Real)):
            raise InputError(f'n_components is {wanted!r}. Give a count, a fraction or "mle".')
        if wanted == "mle" or (wanted is None and not (is_counted and self.missing == "error")):
            wanted = 1.0  # all that vary: how many rows and columns count is not known yet
        elif wanted is None:
            wanted = min(rows, self.n_features_in_)
        if isinstance(wanted, Integral) and wanted == rows:  # `_adopt` adds one of no variance
            wanted = max(1, rows - self._options()["center"])
        setting = "components" if isinstance(wanted, Integral) else "threshold"
        return FitSettings.parse(self._options(), {setting: wanted})

    def _keep(
        self, X: Any, statistics: Statistics, finish: Callable[[], Model | None] | None
    ) -> None:
        """Forget the last model, and keep what more batches build on. `finish` makes the next."""
        if self.missing == "error" and statistics.gaps.any() and self._is_plain(X):
            assert_all_finite(X, input_name="X")  # dpca itself would pass over an empty column
        for name in (*_FITTED, "_model", "model_"):
            self.__dict__.pop(name, None)
        self._statistics = statistics
        self._finish = finish
        self._is_partial = finish is not None
        self._prepared = self._preparation()

    def _preparation(self) -> dict[str, Any]:
        """Give the settings that must stay the same from batch to batch."""
        steps = {step.title: repr(step) for step in steps_for(self.get_params())}
        return steps | {"categorical": str(self.categorical), "missing": str(self.missing)}

    def _adopt(self, model: Model) -> Self:
        """Set the fitted attributes from `model`, with as many components as scikit-learn would."""
        rows = model.n_samples
        is_ours = self.recall is None and self.min_eigenvalue is None
        if is_ours and self.n_components == "mle":
            model = likelihood.likeliest(model)
        elif is_ours and self.n_components in (None, rows) and not self.whiten:
            is_short = model.n_components == rows - 1 < np.sum(~model.empty)
            if is_short:
                model = _with_null_component(model)
        self._model = model
        self.__dict__.update(
            fitted_attributes(model),
            scale_=model.scale,
            n_samples_seen_=model.n_samples,
            n_features_in_=self.n_features_in_,
        )
        return self

    def __getattr__(self, name: str) -> Any:
        """Decompose the batches, or take the drift profile, only when that is asked for."""
        known = self.__dict__
        if name in (*_FITTED, "_model", "model_"):
            with _finishing, one_blas_thread():
                if known.get("_finish") and (model := known["_finish"]()) is not None:
                    self._adopt(model)
                    self._finish = None
                if name == "model_" and name not in known and "_model" in known:
                    known[name] = with_sample(self._model, self._statistics)
        if name not in known:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return known[name]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the sample of rows and, unless batches are being added, the d x d summary."""
        getattr(self, "model_", None)
        state = dict(super().__getstate__())
        if "_statistics" in state:
            statistics = state.pop("_statistics")
            if self._is_partial:
                state["_statistics"] = statistics.without_sample()
        return {name: value for name, value in state.items() if name not in ("_model", "_finish")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | ({"_model": state["model_"]} if "model_" in state else {}))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = [] if self.dtype else ["float64", "float32"]
        return tags

    def to_sklearn(self) -> Any:
        """Give a fitted scikit-learn transformer that has the same scores and needs no dpca."""
        check_is_fitted(self)
        return self.model_.to_sklearn()


def _with_null_component(model: Model) -> Model:
    """Add a component of no variance, in a direction that the others leave out."""
    axes = model.components
    feature = np.argmin(np.where(model.empty, np.inf, model.leverage))
    extra = -axes[:, feature] @ axes
    extra[feature] += 1
    return replace(
        model,
        components=np.vstack([axes, orient(extra[None] / np.linalg.norm(extra))]),
        explained_variance=np.append(model.explained_variance, 0),
        explained_variance_ratio=np.append(model.explained_variance_ratio, 0),
    )


_OPTIONS = [name for name in PCA().get_params() if name not in ("n_components", "random_state")]
PCA.__doc__ = f"{inspect.getdoc(PCA)}\n\n{described(FitSettings, _OPTIONS)}"
