"""Which method reads which setting, so that none is ignored in silence."""

from collections.abc import Iterable

from branchwise.search.declaration import declared
from branchwise.search.settings import SearchSettings


def ignored(settings: SearchSettings, given: Iterable[str]) -> list[str]:
    """Those of the `given` keys that change nothing."""
    if (reads := declared(settings.method).reads) is None:
        return []
    keys = {*given} - ({"n"} if settings.trees == "separate" else set())
    return sorted(keys.intersection(SearchSettings.model_fields) - reads)


def ignoring(settings: SearchSettings, given: Iterable[str]) -> str | None:
    """The same, as a warning."""
    keys = ignored(settings, given)
    return f"method={settings.method} ignores {', '.join(keys)}" if keys else None
