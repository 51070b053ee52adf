"""The state of a `train` call: a run's, with the last step's figures and an unfinished call's."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.errors import InvalidArgument
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.state.entries import ModuleEntry, ObjectEntry, OptimizerEntry, ValueEntry
from shoal.torch.state.listing import SETTINGS, entries_of
from shoal.torch.state.lock import StateLock
from shoal.torch.state.run_state import RunState
from shoal.torch.state.settings import Settings, fixed_settings
from shoal.torch.state.state_dict import pack, to_plain
from shoal.torch.trainer import unfinished
from shoal.training.replica import Snapshot, StateVersion, TrainingOptions

_NAMES = "model", "optimizer", "scheduler", "last"  # as checkpoints have them


class TrainReplica(TorchReplica):
    """A model, optimizer and scheduler, and any further objects, as `train` replicates them."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        further: Mapping[str, Any],
        options: TrainingOptions,
    ) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.last: dict[str, Any] = {"loss": math.nan, "grad_norm": math.nan, "memory": {}}
        self._optimizer_entry = OptimizerEntry("optimizer", optimizer)
        optimized, own = self._optimizer_entry.parameters(), set(model.parameters())
        if not any(p in own and p.requires_grad for p in optimized):
            raise InvalidArgument(
                "the optimizer has none of the model's trainable parameters. Make it from "
                "model.parameters(), after the model is complete and on its device."
            )
        entries = entries_of(further)
        for name in further.keys() & _NAMES:
            raise InvalidArgument(f"train has an entry {name!r} of its own. Rename that of state=.")
        first = ModuleEntry("model", model, has_rest=False), self._optimizer_entry
        rest = ObjectEntry("scheduler", scheduler), ValueEntry("last", self.last), *entries
        super().__init__(RunState([*first, *rest]), options)
        self.trained = list(dict.fromkeys(p for p in optimized if p.requires_grad))
        self._frozen = [p for p in optimized if not p.requires_grad]
        self._fingerprint()  # state that cannot be saved is refused here, and not at a checkpoint

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """If an exception ends the block, let the next call with this model go on from there."""
        try:
            yield
        except BaseException:
            if self.version is not None and (self.version.rounds or self.lock.flaw):
                unfinished.remember(self)
            raise
        unfinished.forget(self.model)

    @contextmanager
    def guarded(self, function: str, *, is_strict: bool = False) -> Iterator[None]:
        """Refuse a user's function that unfreezes a parameter, since it runs on one worker only.

        `is_strict` also refuses changes to the optimizer's and the scheduler's settings.
        """
        settings = self._fingerprint() if is_strict else None
        yield
        if thawed := [p for p in self._frozen if p.requires_grad]:
            name = self.state.names[thawed[0]]
            change = f"unfroze {name}. Call train again for each stage of the training."
        elif settings is not None and settings != self._fingerprint():
            change = (
                "changed the optimizer, the scheduler or what is frozen, which would happen on "
                "the leader only. Leave the learning rate to scheduler=."
            )
        else:
            return
        self.lock.flaw = f"{function} changed the state"
        raise InvalidArgument(f"{function} {change}")

    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        earlier = unfinished.recall(self.model)
        if saved is None and earlier is not None and earlier.can_resume(self):
            self.last.update(earlier.last)
            self.first_settings = earlier.first_settings
            return self._pack(StateVersion(*earlier.version), self.state.capture())
        return super().starting_point(saved, generation)

    def explain(self, names: list[str]) -> str:
        return (
            f"in state{names[0]}, so their models would part. The optimizer, the scheduler and "
            "their hooks must do the same in every worker, and keep all that they remember in a "
            "state_dict. Give train anything else, such as a random generator, in state=."
        )

    def _make_lock(self) -> StateLock:
        return StateLock(defers_signals=True)  # the next call with this model can go on too

    def _settings_against(self, saved: dict[str, Any]) -> tuple[Settings, Settings, Settings]:
        script, first, latest = super()._settings_against(saved)
        earlier = unfinished.recall(self.model)
        if earlier is not None and earlier.has_optimizer_of(self):
            # The rest of the values are those that training left, and not the script's.
            return dict(script.items() - earlier.settings.items()), latest, latest
        if saved.get(SETTINGS) is None:
            first = fixed_settings(latest, self.optimizer, self.scheduler)
        return script, first, latest

    def _fingerprint(self) -> object:
        """Return a comparable copy of the hyperparameters, and of which parameters are trained."""
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        values = (
            to_plain(self._optimizer_entry.groups(), "optimizer.param_groups"),
            to_plain(scheduler, "scheduler.state_dict()"),
            [len(group["params"]) for group in self.optimizer.param_groups],
        )
        packed = pack(values, "the optimizer or the scheduler")
        trained = [parameter.requires_grad for parameter in self.trained]
        return packed.layout.encoded, [view.tobytes() for view in packed.leaves], trained
