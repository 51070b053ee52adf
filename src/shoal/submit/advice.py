"""Warnings about a job that is valid, but may not do what its submitter means."""

from collections.abc import Iterator

from shoal.protocol import inheritance
from shoal.protocol.environment import VISIBLE_GPUS
from shoal.records.jobs import JobSpec, Mode


def advice_on(spec: JobSpec) -> Iterator[str]:
    """Yield one line for each surprise that this job has in store."""
    is_gang = spec.mode is Mode.GANG
    for name in spec.explicit_variables:
        if name == VISIBLE_GPUS:
            if spec.resources.gpus or spec.environment[name] not in ("", "-1"):
                yield (
                    f"--env {name} has no effect: a worker sees the GPUs that --gpus gives it. To "
                    f"choose or share one, put `env {name}=...` before the command, as in "
                    '"Sharing a GPU" in docs/training/gpu.md.'
                )
        elif spec.no_local_rank and name in inheritance.LOCAL_RANK_VARIABLES:
            continue
        elif inheritance.is_set_by_shoal(name, in_gang=is_gang):
            yield (
                f"--env {name} has no effect, since shoal sets it for each worker. To change it "
                f"anyway, put `env {name}=...` before the command."
            )
    if is_gang and spec.max_workers == 1 and spec.resources.gpus > 1 and not spec.no_local_rank:
        yield (
            "this job's one worker has LOCAL_RANK set, so Lightning and Hugging Face's Trainer "
            f"will not spread over its {spec.resources.gpus} GPUs. For them, add --no-local-rank."
        )
