"""What scikit-learn and River expect of a model's settings. Neither is imported unless it is the caller."""

import copy
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Self

from streamcell.stream.errors import InputError


class Estimator:
    """A subclass keeps each keyword of its constructor as an attribute of the same name."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **settings: Any) -> Self:
        """Change settings, and forget what was learned under the old ones."""
        if unknown := settings.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        vars(self).update(vars(self.clone(settings)))
        return self

    def clone(self, new_params: Mapping[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """A model with the same settings, but for `new_params`, that has learned nothing unless asked to."""
        if include_attributes and not new_params:
            return copy.deepcopy(self)
        return type(self)(**self.get_params() | dict(new_params or {}))

    def __repr__(self) -> str:
        changed = (f"{name}={getattr(self, name)!r}" for name in self._changed())
        return f"{type(self).__name__}({', '.join(changed)})"

    @classmethod
    @functools.cache
    def _defaults(cls) -> dict[str, Any]:
        return {name: keyword.default for name, keyword in inspect.signature(cls).parameters.items()}

    def _changed(self) -> list[str]:
        """The settings that differ from their defaults."""
        return [name for name, usual in self._defaults().items() if getattr(self, name) != usual]

    def _refuse_idle(self, choice: str, users: Mapping[str, tuple[str, ...]]) -> None:
        """`users` gives, for some settings, the values of the setting `choice` under which they have any effect."""
        for name in self._changed():
            if name in users and getattr(self, choice) not in users[name]:
                raise InputError(f"{name} needs {choice} {' or '.join(map(repr, users[name]))}")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, RegressorTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type="regressor",
            target_tags=TargetTags(required=True, multi_output=True),
            transformer_tags=TransformerTags() if hasattr(self, "transform") else None,
            regressor_tags=RegressorTags(),
            input_tags=InputTags(allow_nan=True),
        )

    _supervised = True

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # River accepts only its own Regressor, and isinstance() reads this first. Registering here works
        # whether River is imported before or after the model is made.
        if regressor := getattr(sys.modules.get("river.base"), "Regressor", None):
            regressor.register(Estimator)
        return type(self)
