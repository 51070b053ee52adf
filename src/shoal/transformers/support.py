"""The releases that the adapter was tested with, and the settings that it refuses."""

from collections.abc import Iterator
from typing import Any

import accelerate
import transformers

from shoal.errors import InvalidArgument
from shoal.torch import adapters

TESTED = {transformers: "5.27", accelerate: "1.16"}


def warn_of_untested_releases() -> None:
    adapters.warn_of_untested_releases("the elastic Trainer", TESTED)


def refusal(what: str, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"the elastic Trainer does not support {what}: {reason}. Do without it, or keep "
        "transformers.Trainer and add shoal.transformers.PreemptionCallback, which saves on a "
        "notice of preemption."
    )


def require_supported(args: Any, model: Any = None) -> None:
    for what, reason in _unsupported(args, model):
        raise refusal(what, reason)


def _unsupported(args: Any, model: Any) -> Iterator[tuple[str, str]]:
    whole = "every worker holds the whole model"
    for name, reason in {
        "deepspeed": f"DeepSpeed shards the state, but {whole}",
        "fsdp": f"FSDP shards the state, but {whole}",
        "parallelism_config": whole,
        "auto_find_batch_size": "the result would depend on each worker's memory",
        "enable_jit_checkpoint": "a preempted worker hands its state over, and needs no save",
    }.items():
        if getattr(args, name, None):
            yield name, reason
    if getattr(model, "is_distributed_loading_by_transformers", False):
        yield "a model with a distributed_config", whole
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"optim={optimizer!r}", "it updates the model before the gradients are added up"
    if args.world_size > 1:
        yield "torchrun or accelerate launch", "its workers are started by shoal run -n"
    if args.n_gpu > 1 and len(set(getattr(model, "hf_device_map", {}).values())) < 2:
        yield (
            f"DataParallel over {args.n_gpu} GPUs",
            "a worker uses one GPU, so give it --gpus 1 or set CUDA_VISIBLE_DEVICES",
        )
