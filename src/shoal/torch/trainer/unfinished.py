"""Remembers how far an unfinished `train` call got with a model, so that the next can go on.

`train` changes the model in place, so a second call from step 0 would train it twice.
"""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from shoal.errors import InvalidArgument
from shoal.torch.state.run_state import versions_of
from shoal.torch.state.settings import Settings
from shoal.training.replica import StateVersion
from shoal.util.notices import warn

if TYPE_CHECKING:
    from shoal.torch.trainer.train_replica import TrainReplica

_by_model: weakref.WeakKeyDictionary[nn.Module, "UnfinishedCall"] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class UnfinishedCall:
    """Where a `train` call stood when an exception ended it. It keeps no model alive."""

    version: StateVersion
    last: dict[str, Any]  # the last step's loss and norm, and the memory of `on_step`
    partitions_and_seed: tuple[int, int]
    optimizer: weakref.ref[Any]
    schedule: tuple[int, object]
    parameter_versions: list[int]
    first_settings: str | None  # as a checkpoint of the call records them
    settings: Settings
    is_torn: bool  # it ended halfway through an update

    def has_optimizer_of(self, replica: "TrainReplica") -> bool:
        return self.optimizer() is replica.optimizer and self.schedule == _schedule_of(replica)

    def can_resume(self, replica: "TrainReplica") -> bool:
        """Return whether a call that has no checkpoint goes on from here, and say which it does.

        It starts afresh if the script has changed the weights or brings another optimizer. One
        that brings neither, and yet cannot go on, is refused.
        """
        options, steps = replica.options, self.version.rounds - self.version.is_done
        subject = f"the last call of train with this model ended after {steps} steps, unfinished"
        if self.parameter_versions != versions_of(replica.state.parameters):
            change = "The weights have been changed since"
        elif not self.has_optimizer_of(replica):
            change = "This one has another optimizer or scheduler"
        else:
            if self.is_torn:
                obstacle = "It left a step half applied"
            elif self.partitions_and_seed != (options.partitions, options.seed):
                obstacle = "It had other partitions or another seed"
            elif options.iterations is not None and options.iterations < steps:
                obstacle = f"That is more than the {options.iterations} asked for"
            else:
                warn(f"{subject}. This one resumes it.")
                return True
            raise InvalidArgument(
                f"{subject}. {obstacle}, so this call cannot resume it. To start from step 0, "
                "make a new model and optimizer."
            )
        warn(f"{subject}. {change}, so it starts from step 0, with the model as it is.")
        return False


def remember(replica: "TrainReplica") -> None:
    assert replica.version is not None
    _by_model[replica.model] = UnfinishedCall(
        replica.version,
        dict(replica.last),
        (replica.options.partitions, replica.options.seed),
        weakref.ref(replica.optimizer),
        _schedule_of(replica),
        versions_of(replica.state.parameters),
        replica.first_settings,
        replica.state.settings(),
        replica.lock.flaw is not None,
    )


def recall(model: nn.Module) -> UnfinishedCall | None:
    return _by_model.get(model)


def forget(model: nn.Module) -> None:
    _by_model.pop(model, None)


def _schedule_of(replica: "TrainReplica") -> tuple[int, object]:
    """Return the scheduler's identity and position. A new one may have the `id` of a dead one."""
    return id(replica.scheduler), getattr(replica.scheduler, "last_epoch", None)
