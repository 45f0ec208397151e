"""A solver's models, loaded when they are first needed, and shared by its variants."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from branchwise.engine.model_settings import POLICY_STATES
from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.runtime.process import without_collections
from branchwise.search.settings import SearchSettings
from branchwise.solver.identity import sampler_identity, sampling_code
from branchwise.solver.settings import SolverSettings
from branchwise.tasks.format import StepFormat

if TYPE_CHECKING:
    from branchwise.engine.draw_store import DrawStore
    from branchwise.engine.scheduler import Engine


class Models:
    def __init__(self, policy: str, format: StepFormat, settings: SolverSettings) -> None:
        self._policy, self._format, self._settings = policy, format, settings
        self.engine: Engine | None = None

    @functools.cached_property
    def identity(self) -> str:
        return sampler_identity(self._policy, self._format, self._settings)

    @functools.cached_property
    def store(self) -> "DrawStore | None":
        folder = self._settings.keep_draws
        return self.store_in(Path(folder)) if folder else None

    def store_in(self, folder: Path) -> "DrawStore":
        from branchwise.engine.draw_store import DrawStore

        return DrawStore(
            folder / f"{fingerprint(self.identity, sampling_code(self._settings))}.sqlite"
        )

    def can_serve(self, other: "Models") -> bool:
        """In the other's place. Verifiers that a search does not ask for do it no harm."""
        unused = () if other._settings.has_verifier else ("verifier", "outcome_verifier")
        return self.is_like(other, *unused)

    def is_like(self, other: "Models", *apart_from: str) -> bool:
        def loaded(one: Models) -> object:
            unread = {*SearchSettings.model_fields, "batch", *apart_from}
            settings = one._settings.model_dump(exclude=unread)
            return one._policy, one._format, settings

        return loaded(self) == loaded(other)

    def load(self, search: SolverSettings) -> "Engine":
        """The engine, with all that this search needs of it."""
        with without_collections():
            from branchwise.engine.build import load_engine

            own, store = self._settings, self.store
            engine = self.engine or load_engine(
                self._policy, self._format, own, own.verifier, own.outcome_verifier
            )
        for setting, needs in search.needs_of_policy().items():
            if lacking := engine.policy.lacks(needs):
                raise InputError(f"{setting} needs {lacking}, which this back end does not give")
        if search.limits_thinking and engine.policy.tops and not engine.policy.reads_any_tops:
            raise InputError(
                "a limit on thinking writes tokens of which this server gives no confidence; "
                "use backend=remote, or name a local copy of the model and set served_as"
            )
        readers = len(engine.readers) if self.engine else 0
        if not engine.embedder:
            _add_embedder(engine, search)
        if store and own.host.loads_weights:
            for reader in engine.readers[readers:]:
                reader.keep_in(store)
        self.engine = engine
        return engine

    def close(self) -> None:
        if self.engine:
            from branchwise.engine.build import free_memory

            self.engine.policy.close()
            self.engine = None
            for known in ("identity", "store"):  # the files may have changed by the next load
                vars(self).pop(known, None)
            free_memory()


def _add_embedder(engine: "Engine", search: SolverSettings) -> None:
    from branchwise.engine.embedder import Embedder, StateEmbedder
    from branchwise.models.loading import pick_device

    # Needed or not, as the cache has to keep the states from its first token on.
    if search.embedder == POLICY_STATES:
        engine.embedder = StateEmbedder(engine.policy.runners[0])
        engine.readers.append(engine.embedder.reader)
    elif search.needs_embedder:
        engine.embedder = Embedder(str(search.embedder), pick_device(search.device))
