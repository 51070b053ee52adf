"""`ElasticStrategy`: the Lightning strategy that trains on however many workers a job has."""

import fcntl
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning
import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.states import TrainerFn

from shoal.errors import InvalidArgument
from shoal.lightning import loggers, refusals
from shoal.lightning.data import UnreadLoader
from shoal.lightning.fit import ElasticFit
from shoal.lightning.leadership import Leadership
from shoal.lightning.metrics import forward_logs
from shoal.torch import Run
from shoal.torch.adapters import overriding, warn_of_untested_releases
from shoal.training.worker_environment import worker_environment


class ElasticStrategy(SingleDeviceStrategy):
    """A strategy whose result is bitwise identical for any workers, whichever of them die.

        trainer = lightning.Trainer(strategy=ElasticStrategy(), accumulate_grad_batches=8)

    The workers share out the `accumulate_grad_batches` batches of each step. To Lightning each is a
    world of one device, and the job's leader is rank zero.

    Args:
        seed: It seeds shuffling and dropout. The default is that of `seed_everything`, or else 0.
        options: The other keywords of `shoal.torch.Run`, such as `checkpoint` and `threads`.
    """

    strategy_name = "shoal_elastic"

    def __init__(self, *, seed: int | None = None, **options: Any) -> None:
        if "partitions" in options:
            raise InvalidArgument("the partitions are the Trainer's accumulate_grad_batches.")
        Run({}, seed=seed or 0, **options)  # so that a wrong keyword is refused here
        warn_of_untested_releases("ElasticStrategy", {lightning: "2.6"})
        Strategy.__init__(self)
        self._seed, self._options, self._leadership = seed, options, Leadership()
        self.local_rank, self.world_size = 0, 1
        # Lightning fills in the first two. The third keeps it from looking for Slurm or torchrun.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1
        self.cluster_environment = LightningEnvironment()

    def __repr__(self) -> str:
        # The Trainer of the other package shows this as it turns the strategy down.
        return "<ElasticStrategy for lightning.Trainer: import lightning, not pytorch_lightning>"

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0]

    @property
    def is_global_zero(self) -> bool:
        self._leadership.refresh()
        return self._leadership.is_leader

    @property
    def global_rank(self) -> int:  # type: ignore[override]
        return int(not self.is_global_zero)

    def process_dataloader(self, dataloader: object) -> object:
        return UnreadLoader(dataloader) if self._trainer.training else dataloader

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        # `trainer.log_dir` comes through here, and scripts read it in the leader alone.
        logger = self._trainer.logger
        folders = [getattr(logger, name, None) for name in ("log_dir", "save_dir")]
        if isinstance(obj, str) and obj in (*folders, self._trainer.default_root_dir):
            return obj
        return self._leadership.on_leader(lambda: obj, "a broadcast")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return self._leadership.on_leader(lambda: bool(decision), "a callback's decision")

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        save = partial(super().save_checkpoint, checkpoint, filepath, storage_options)
        self._leadership.on_leader(save, "trainer.save_checkpoint")

    def remove_checkpoint(self, filepath: Any) -> None:
        remove = partial(super().remove_checkpoint, filepath)
        self._leadership.on_leader(remove, "the removal of a checkpoint")

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._trainer.state.fn == TrainerFn.FITTING:
            refusals.check_trainer(self._trainer)

    def _configure_launcher(self) -> None:
        if len(self.parallel_devices) > 1 or self.num_nodes > 1:
            raise refusals.refusal(
                "several devices or num_nodes in one worker",
                "Set devices=1 and ask for workers with shoal run -n",
            )
        self._launcher = _InPlace(self._launch)

    def _launch(self, function: Callable[[], Any], trainer: Trainer) -> Any:
        self._trainer, leadership = trainer, self._leadership
        forward_logs(trainer)
        leadership.histories = loggers.histories_of(trainer)
        # Only a fit's first step tells whether it resumes a history.
        leadership.take(leadership.is_leader, may_write=trainer.state.fn != TrainerFn.FITTING)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._seed is None else self._seed
        fit = ElasticFit(trainer, leadership, self._options | {"seed": seed})
        data = trainer._data_connector
        with (
            overriding(trainer.fit_loop, run=fit.run),
            overriding(data, prepare_data=partial(_in_turn, data.prepare_data)),
            # Lightning's handler of SIGTERM would end the script with 0, as though it had finished.
            overriding(trainer._signal_connector, register_signal_handlers=lambda: None),
        ):
            return function()


class _InPlace(_Launcher):
    """A launcher that starts no process. It is the one hook around a whole call of the trainer."""

    def __init__(self, launch: Callable[[Callable[[], Any], Trainer], Any]) -> None:
        self._launch = launch

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = kwargs.pop("trainer")
        return self._launch(partial(function, *args, **kwargs), trainer)

    def kill(self, signum: Any) -> None:
        """Do nothing: there is no other process."""


def _in_turn(prepare: Callable[[], None]) -> None:
    """Run `prepare_data` in one of a node's workers at a time, so that one downloads for all."""
    with ExitStack() as stack:
        if (env := worker_environment()) is not None:
            path = env.scratch.parent / "prepare_data.lock"
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        prepare()
