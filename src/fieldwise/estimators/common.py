"""What every estimator has: parameters, and fitted state that is replaced as a whole."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fieldwise.estimators.summary import Summary

Columns = Sequence[str] | str | None
State = TypeVar("State")


class Estimator(BaseEstimator, Generic[State]):
    _fit: State
    summary: Callable[[], Summary]
    n_jobs: int | None
    verbose: bool

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    @property
    def _fitted(self) -> State:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self._fit

    @property
    def _repr_html_(self) -> Any:
        return self.summary()._repr_html_ if self.__sklearn_is_fitted__() else super()._repr_html_

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if self.__sklearn_is_fitted__():
            return {"text/plain": repr(self), "text/html": self._repr_html_()}
        return super()._repr_mimebundle_(**options)
