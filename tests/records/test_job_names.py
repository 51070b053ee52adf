"""A job's default name, as its owner and as other users see it."""

import random
import shlex

import pytest

from shoal.controller.api.visibility import public_name
from shoal.records.job_names import default_name

NAMES = {
    "python -u train.py --lr 1": "train.py",
    "/env/bin/python3.12 -W ignore -Xdev src/train_GPT2.py": "train_GPT2.py",
    "python -m pkg.mod": "pkg.mod",
    "python -um pkg.mod": "pkg.mod",
    "torchrun --nproc-per-node 2 train.py": "train.py",
    "torchrun --standalone --nproc_per_node=2 --rdzv_endpoint head:29500 -m pkg.mod": "pkg.mod",
    "python -m torch.distributed.run --nnodes 1:4 --standalone train.py": "train.py",
    "bash job.sh": "job.sh",
    "bash -euo pipefail jobs/job.sh": "job.sh",
    "env A=1 B=b.py python train.py": "train.py",
    "env -u A nice -n 5 ./train.sh": "train.sh",
    "env A=1 sleep 5": "sleep",
    "uv run train.py": "train.py",
    "uv run --with numpy --frozen -- python -u train.py": "train.py",
    "conda run -n lab --no-capture-output torchrun --nproc-per-node gpu train.py": "train.py",
    "accelerate launch --multi_gpu --config_file a.yaml --num_processes 2 train.py": "train.py",
    "deepspeed --num_gpus 2 train.py": "train.py",
    "mpirun -np 4 -x KEY python train.py": "train.py",
    "./train.sh": "train.sh",
    "sleep 5": "sleep",
    # These name no script, or leave it in doubt.
    "python -c pass": "python",
    "python -cpass": "python",
    "python -": "python",
    "bash -lc 'python train.py'": "bash",
    "bash -s": "bash",
    "env -S 'A=1 true'": "env",
    "uv pip install": "uv",
    "uv run --unknown tool": "uv",
    "torchrun --unknown train.py": "torchrun",
}


@pytest.mark.parametrize(("line", "name"), NAMES.items())
def test_the_name_is_the_scripts_whatever_arguments_follow(line, name):
    words, choose = shlex.split(line), random.Random(line).choices
    arguments = ["secret.py", "secret", "-m", "--", "--key", "--key=secret.sh", "7", "python"]
    for count in [0, *range(1, 5)] * 20:
        command = (*words, *choose(arguments, k=count))
        assert (default_name(command), public_name(command)) == (name, name), command


@pytest.mark.parametrize(
    ("line", "public"),
    [
        ("python 'train.py --key secret'", "python"),
        ("python --key=secret.py train.py", "python"),
        ("python secret", "python"),
        ("python KEY=a/secret.py", "python"),
        ("python -m 'pkg --key secret'", "python"),
        ("env A=1 secret", "env"),
        ("uv run https://me:secret@host/secret.py", "uv"),
        ("torchrun --token secret.py train.py", "torchrun"),
        ("torchrun --rdzv-id secret.py train.py", "train.py"),
        ("KEY=secret python train.py", "(unnamed)"),
    ],
)
def test_others_see_nothing_that_may_be_an_argument(line, public):
    assert public_name(tuple(shlex.split(line))) == public


@pytest.mark.parametrize("line", ["python", "python -W", "python -m", "env A=1", "uv", "python ''"])
def test_a_launcher_with_nothing_to_launch_keeps_its_name(line):
    assert default_name(shlex.split(line)) == line.split()[0]
