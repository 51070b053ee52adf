"""`Trainer`, `Seq2SeqTrainer`, and `elastic` for any other subclass of the stock Trainer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any, TypeVar

import transformers

from shoal.errors import InvalidArgument
from shoal.torch.adapters import overriding
from shoal.torch.loop.loop import Loop
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.loop.run import Run
from shoal.torch.state.run_state import RunState
from shoal.training.metrics.recording import log_numbers
from shoal.training.worker_environment import worker_environment
from shoal.transformers import process, support
from shoal.transformers.evaluation import Evaluation, Share, alone
from shoal.transformers.leadership import set_process_index, set_process_zero
from shoal.transformers.training import Training

T = TypeVar("T", bound=transformers.Trainer)

_RUN_OPTIONS = (
    *("threads", "checkpoint", "checkpoint_every", "keep_checkpoints"),
    *("round_timeout", "rebalance"),
)

support.warn_of_untested_releases()
process.hide_ranks()


class Trainer(transformers.Trainer):
    """Hugging Face's `Trainer`, on however many workers its job has, with the same bits.

    The workers share the `gradient_accumulation_steps` batches of each step, and evaluations.

    Attributes:
        run_options: Further arguments for `shoal.torch.Run`, such as `{"threads": 4}`.
    """

    run_options: Mapping[str, Any] = MappingProxyType({})
    _training: Training | None = None

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        if args is None:
            args = transformers.TrainingArguments(output_dir="tmp_trainer")
        process.make_single(args)
        support.require_supported(args, model)
        env = worker_environment()
        set_process_index(args.distributed_state, env is None or env.worker.slot == 0)
        super().__init__(model, args, *others, **options)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any
    ) -> Any:
        """Train as the stock method does. A worker that joins begins where the others are."""
        if trial is not None:
            self.hyperparameter_search()
        support.require_supported(self.args, self.model)
        with self._run() as run:
            training = Training(self, run, resume_from_checkpoint)
            with overriding(self, _training=training), training.installed():
                return super().train(None, None, *others, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate as the stock method does, with the batches shared among the workers."""
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        options: dict[str, Any] = {
            "prediction_loss_only": prediction_loss_only,
            "ignore_keys": ignore_keys,
        }
        with self._sharing() as share:
            evaluation: Any = Evaluation(self, dataloader, share, **options)
            with evaluation.replayed():
                return super().evaluation_loop(
                    evaluation, description, metric_key_prefix=metric_key_prefix, **options
                )

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        """Log as the stock method does, and add the numbers to the job's metrics."""
        super().log(logs, *others, **options)
        log_numbers(logs, self.state.global_step)

    def hyperparameter_search(self, *_: Any, **__: Any) -> Any:
        """Refuse: the workers could not agree on the trials."""
        raise support.refusal("hyperparameter_search", "each worker would draw its own trials")

    def _run(self) -> Run:
        for name in self.run_options.keys() - _RUN_OPTIONS:
            raise InvalidArgument(f"run_options has {name!r}, but takes {', '.join(_RUN_OPTIONS)}.")
        partitions = self.args.gradient_accumulation_steps
        return Run({}, partitions=partitions, seed=self.args.seed, **self.run_options)

    @contextmanager
    def _sharing(self) -> Iterator[Share]:
        """Yield the way to share an evaluation. Outside `train` it is a loop of one step."""
        if self._training is not None:
            yield self._training.sharing.map
            return
        with self._run() as run:
            if worker_environment() is None:
                yield alone
                return
            options = replace(run._options, iterations=1, checkpoint=None)
            loop = Loop(TorchReplica(RunState([]), options), [], remedy="", is_seeded=False)
            with loop.opened():
                # The results are not stored, so a worker that comes too late computes them.
                if loop.begin_step():
                    yield loop.map
                    loop.end_step()
                    loop.begin_step()
                else:
                    yield alone
            set_process_zero(self, loop.call.is_leader)


def elastic(cls: type[T]) -> type[T]:
    """Return an elastic subclass of a subclass of `transformers.Trainer`, such as TRL's."""
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise InvalidArgument(
            f"elastic takes a subclass of transformers.Trainer, not {cls!r:.80}. Call it on the "
            "class: elastic(SFTTrainer)(model, ...)."
        )
    made: type[T] = _elastic(cls)  # type: ignore[arg-type]
    return made


@cache
def _elastic(cls: Any) -> Any:
    if issubclass(cls, Trainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer
    for name in ("_inner_training_loop", "_run_epoch"):
        if getattr(cls, name) is not getattr(transformers.Trainer, name):
            raise support.refusal(f"{cls.__name__}.{name}", "it replaces the stock loop")
    return type(cls.__name__, (cls, Trainer), {"__doc__": cls.__doc__, "__module__": __name__})


class Seq2SeqTrainer(transformers.Seq2SeqTrainer, Trainer):
    """Hugging Face's `Seq2SeqTrainer`, elastic as `Trainer` is. The workers share generation."""
