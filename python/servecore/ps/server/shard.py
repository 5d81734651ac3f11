"""One shard's variables. Each step, push or restore changes them atomically, under one lock."""

import contextlib
import threading
from collections.abc import Iterator

from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps import specs
from servecore.ps.checkpoint import files
from servecore.ps.checkpoint.folder import CheckpointFolder
from servecore.ps.specs import TableSpec
from servecore.ps.variables import DensePiece, TableRows, Variable
from servecore.rpc import Member, PeerLost


class Shard:
    """Handles the requests of the same names. `messages` says what each one means."""

    def __init__(self, checkpoints: CheckpointFolder) -> None:
        self.index, self.count = 0, 1
        self._checkpoints = checkpoints
        self._lock = threading.Lock()
        self._variables: dict[str, Variable] = {}
        self._tick = self._step = 0
        self._staged: dict[int, m.Stage] = {}  # by rank
        self._loaded: tuple[int, dict[str, Variable]] = 0, {}  # a restore's task and variables
        self._failure = ""  # set if a decision failed, after which every request fails

    def declare(self, client: Member, ask: m.Declare) -> None:
        spec = ask.spec
        with self._locked(None):
            if existing := self._variables.get(spec.name):
                why = specs.difference(existing.spec, spec)
                if (
                    not why
                    and isinstance(existing, DensePiece)
                    and existing.digest not in ("", ask.digest)
                ):
                    why = "its init has other values. Seed every trainer alike, or leave init out"
                if why:
                    raise InvalidRequest(f"{spec.name!r} is already declared differently: {why}")
            elif client.group != m.TRAINERS:
                raise InvalidRequest(
                    f"no trainer has declared {spec.name!r}, and an evaluator cannot"
                )
            elif isinstance(spec, TableSpec):
                self._variables[spec.name] = TableRows(spec)
            else:
                piece = DensePiece(spec, spec.piece(self.index, self.count), ask.digest)
                piece.values[0] = ask.piece
                self._variables[spec.name] = piece

    def advance(self, _: Member, ask: m.Advance) -> None:
        with self._locked(ask.decision):
            pass

    def list_variables(self, _: Member, ask: m.ListVariables) -> m.ReadReply:
        with self._locked(ask.decision):
            return self._reply([variable.spec for variable in self._variables.values()])

    def pull(self, _: Member, ask: m.Pull) -> m.ReadReply:
        with self._locked(ask.decision):
            return self._reply(self._find(ask.name).pull(ask.ids, ask.create))

    def list_ids(self, _: Member, ask: m.ListIds) -> m.ReadReply:
        with self._locked(ask.decision):
            return self._reply(self._table(ask.name).rows.ids())

    def pull_changes(self, _: Member, ask: m.PullChanges) -> m.ReadReply:
        with self._locked(ask.decision):
            return self._reply(self._table(ask.name).changes(ask.cursor))

    def push(self, _: Member, ask: m.Push) -> None:
        with self._locked(ask.decision):
            variable = self._find(ask.name)
            variable.check(ask.gradient)
            self._step = max(self._step, ask.step)
            variable.apply([ask.gradient], 1, self._step)

    def stage(self, trainer: Member, ask: m.Stage) -> None:
        with self._locked(ask.decision):
            for name, gradient in ask.gradients.items():
                self._find(name).check(gradient)
            existing = self._staged.get(trainer.rank)
            # An abandoned attempt may arrive late, and must not replace a newer one.
            if not existing or existing.ticket < ask.ticket:
                self._staged[trainer.rank] = ask

    def save(self, _: Member, ask: m.Save) -> list[m.Saved]:
        with self._locked(ask.decision):
            folder = self._checkpoints.staged_path(ask.stage)
            return files.save_shard(folder, self.index, self._variables)

    def load(self, _: Member, ask: m.Load) -> int:
        """Read a checkpoint into new variables. A later decision swaps them in.

        The files are read without the lock. If two loads overlap, the later task's is kept.
        """
        with self._locked(ask.decision):
            declared = dict(self._variables)
            self._loaded = max(self._loaded, (ask.task, {}), key=_task)
        step, loaded = files.load_shard(
            self._checkpoints.path_of(ask.name, ask.number),
            declared,
            index=self.index,
            count=self.count,
            task=ask.task,
        )
        with self._lock:
            self._loaded = max((ask.task, loaded), self._loaded, key=_task)
        return step

    @contextlib.contextmanager
    def _locked(self, decision: m.Decision | None) -> Iterator[None]:
        """Take the lock, and apply `decision` first if this shard has not yet done so."""
        with self._lock:
            if decision and decision.tick > self._tick and not self._failure:
                try:
                    self._apply(decision)
                except Exception as error:  # A MemoryError, say, may leave a step half applied.
                    self._failure = f"shard {self.index} failed at step {decision.step}: {error!r}"
            if self._failure:
                raise PeerLost(f"{self._failure}. Restart the shards, and restore a checkpoint.")
            yield

    def _apply(self, decision: m.Decision) -> None:
        if decision.tick != self._tick + 1:
            raise LookupError("it has missed a decision")
        task, loaded = self._loaded
        if decision.restored not in (0, task):
            raise LookupError("it has not loaded the checkpoint")
        self._variables |= loaded if decision.restored else {}
        self._loaded = task, {}
        stages = [self._staged.pop(rank) for rank, _ in decision.tickets]
        if [stage.ticket for stage in stages] != [ticket for _, ticket in decision.tickets]:
            raise LookupError("it lacks a trainer's gradients")
        for name in {name for stage in stages for name in stage.gradients}:
            gradients = [stage.gradients[name] for stage in stages if name in stage.gradients]
            self._variables[name].apply(gradients, len(stages), decision.step - 1)
        self._tick, self._step = decision.tick, decision.step

    def _reply(self, value: object) -> m.ReadReply:
        return self._tick, value

    def _find(self, name: str) -> Variable:
        if name not in self._variables:
            raise InvalidRequest(f"no variable named {name!r} has been declared")
        return self._variables[name]

    def _table(self, name: str) -> TableRows:
        if not isinstance(variable := self._find(name), TableRows):
            raise InvalidRequest(f"{name!r} is not a table")
        return variable


def _task(loaded: tuple[int, object]) -> int:
    return loaded[0]
