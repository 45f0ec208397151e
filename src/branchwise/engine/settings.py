"""Every setting of the engine: the models', and the options that the built-in back ends declare."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from branchwise.engine import backends
from branchwise.engine.backend import Backend
from branchwise.engine.model_settings import ModelSettings
from branchwise.errors import InputError
from branchwise.plugins import resolve
from branchwise.settings import composed, with_options

# Each file in backends/ has a class of its own name.
BACKENDS = {
    module.name: f"{backends.__name__}.{module.name}:{module.name.title()}"
    for module in pkgutil.iter_modules(backends.__path__)
}


def backend_named(name: str) -> type[Backend]:
    kind = resolve("backend", name, BACKENDS)
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise InputError(f"backend '{name}' is not a subclass of branchwise.Backend")
    return kind


if TYPE_CHECKING:
    _BuiltIn = ModelSettings
else:
    _BuiltIn = composed(
        "_BuiltIn", [ModelSettings, *(backend_named(b).Options for b in BACKENDS)], __name__
    )


class EngineSettings(_BuiltIn):
    @classmethod
    def gathered(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        name, values = values.get("backend"), super().gathered(values)
        if isinstance(name, str) and ":" in name and (own := backend_named(name).Options):
            return with_options(values, "backend_options", name, own, cls.model_fields)
        return values

    @property
    def host(self) -> type[Backend]:
        """The back end's class, which says what it can do."""
        return backend_named(self.backend)

    @property
    def host_options(self) -> Any:
        """As an instance of the class that the back end declares."""
        if (kind := self.host.Options) is None:
            return None
        return kind.model_validate(
            self.model_dump(include={*kind.model_fields}) | self.backend_options
        )

    def is_model(self, policy: str) -> bool:
        """Whether a policy's name is a folder or a Hub id, and not only a server's name for it."""
        return self.host.takes_tokens or Path(policy).is_dir()

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        own = self.host.Options.model_fields if self.host.Options else {}
        if ("urls" in own) != bool(getattr(self, "urls", ())):
            raise ValueError("urls and backend=remote or backend=chat go together")
        lacks_int8 = self.host.loads_weights and not self.host.has_states
        if self.dtype == "int8" and (lacks_int8 or not self.cache or self.device_map):
            raise ValueError("dtype=int8 is for torch, with its cache and without device_map")
        return self
