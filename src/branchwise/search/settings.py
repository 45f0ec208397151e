"""Every setting of a search: the tree's, and the options that the built-in methods declare."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from branchwise.search.declaration import METHODS, Declaration, declared
from branchwise.search.tree_settings import TreeSettings
from branchwise.settings import composed, with_options

if TYPE_CHECKING:
    from branchwise.search.methods import sample

    class _BuiltIn(TreeSettings, sample.Options): ...

else:
    _BuiltIn = composed(
        "_BuiltIn", [TreeSettings, *(declared(m).options for m in METHODS)], __name__
    )


class SearchSettings(_BuiltIn):
    @classmethod
    def gathered(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        name, values = values.get("method"), super().gathered(values)
        if isinstance(name, str) and ":" in name and (own := declared(name).options):
            return with_options(values, "options", name, own, cls.model_fields)
        return values

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        if self.with_greedy and self.file_budget:
            raise ValueError("with_greedy and file_budget do not work together")
        return self

    @property
    def traits(self) -> Declaration:
        return declared(self.method)

    @property
    def shares_budget(self) -> bool:
        return bool(self.file_budget) and self.traits.independent

    @property
    def has_fixed_samples(self) -> bool:
        """Whether the candidates are independent samples, whose number no answer decides."""
        varies = self.early_stop != "none" or self.file_budget or self.with_greedy
        varies = varies or bool(self.escalate_below)
        return self.traits.independent and not varies
