"""A Hydra application, which writes a result into the directory of its trial."""

import json
import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    result = {
        "sum": config.rate + config.depth,
        "array": os.environ["SLURM_ARRAY_JOB_ID"],
        "index": os.environ["SLURM_ARRAY_TASK_ID"],
    }
    Path(HydraConfig.get().runtime.output_dir, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
