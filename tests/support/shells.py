"""A real pseudo-terminal around `shoal shell` and `shoal exec`, and what each engine must pass."""

import sys
import termios
from contextlib import contextmanager

import pexpect
from support.cli import TIMEOUT, wait_until

SHELL = ["bash", "--norc", "--noprofile"]
PROMPT = "ready> "


@contextmanager
def on_terminal(directory, env, *args):
    """Yield a `shoal` command that runs on a terminal of 30 rows and 100 columns."""
    child = pexpect.spawn(
        sys.executable,
        ["-m", "shoal", *map(str, args)],
        cwd=directory,
        env=env | {"TERM": "vt220", "SHELL": "/bin/sh"},
        dimensions=(30, 100),
        timeout=TIMEOUT,
        encoding="utf-8",
    )
    child.delaybeforesend = None
    child.modes = termios.tcgetattr(child.child_fd)
    try:
        yield child
    finally:
        child.close(force=True)


def ask(child, line, answer=""):
    """Type a line, and wait for its answer and then for the prompt."""
    child.sendline(line)
    child.expect(answer)
    child.expect_exact(PROMPT)


def await_prompt(child):
    ask(child, "PS1='rea''dy> '")


def exit_code(child):
    """Wait for the command's end, check that it restored the terminal, and return its code."""
    child.expect(pexpect.EOF)
    assert termios.tcgetattr(child.child_fd) == child.modes
    return child.wait()


def drive_a_terminal(child):
    """Check the size, TERM, Ctrl-C, job control and the exit code of a bash on `child`."""
    await_prompt(child)
    ask(child, "echo $TERM $(stty size)", "vt220 30 100")
    child.setwinsize(41, 132)
    ask(child, "until [ \"$(stty size)\" = '41 132' ]; do sleep 0.02; done")
    child.sendline("sh -c 'echo be$((1))gun; exec sleep 600'")
    child.expect("be1gun")
    child.sendcontrol("z")
    child.expect("Stopped")
    ask(child, "bg; jobs", "Running")
    ask(child, "kill %1; wait")
    child.sendline("sh -c 'echo be$((2))gun; exec sleep 600'")
    child.expect("be2gun")
    child.sendcontrol("c")
    child.expect_exact(PROMPT)
    ask(child, "echo code $?", "code 130")
    child.sendline("exit 7")
    assert exit_code(child) == 7


def check_shell_and_exec(cluster, *flags):
    """Drive a shell with these job flags, and a second terminal inside its job."""
    place = cluster.directory, cluster.env
    with on_terminal(*place, "shell", *flags, "--", *SHELL) as shell:
        (job,) = wait_until(lambda: cluster.client.jobs(history=0))
        cluster.await_running(job.id)
        with on_terminal(*place, "exec", job.id, "--pty", "--", *SHELL) as second:
            drive_a_terminal(second)
        seen = cluster.client.exec(job.id, ["sh", "-c", "echo $SHOAL_NODE $CUDA_VISIBLE_DEVICES"])
        drive_a_terminal(shell)
    status = cluster.wait(job.id)
    assert (status.name, status.reason) == ("shell", "its shell exited with code 7")
    assert (status.state, status.failure.exit_code) == ("failed", 7)
    node, *gpus = seen.stdout.decode().split()
    assert node == status.workers[0].node
    return gpus
