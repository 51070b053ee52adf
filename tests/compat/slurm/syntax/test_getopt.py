"""The parser of command lines, and the table of options."""

import pytest

from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit import options
from shoal.compat.slurm.syntax import getopt

FLAGS = getopt.flags("l,label c,cpus= mem= mem-per-cpu= K,kill=? D,chdir|workdir= x,exclude=")


@pytest.mark.parametrize(
    ("line", "given", "words"),
    [
        ("--mem 4G --mem=5G", [("mem", "4G"), ("mem", "5G")], []),
        ("-c4 -lc 5", [("cpus", "4"), ("label", None), ("cpus", "5")], []),
        ("--mem-p=1 --work /x", [("mem-per-cpu", "1"), ("chdir", "/x")], []),
        ("--kill 1 -K0 -K", [("kill", None), ("kill", "0"), ("kill", None)], ["1"]),
        ("12 -x -l - -- -l", [("exclude", "-l")], ["12", "-", "-l"]),
        ("--mem=", [("mem", "")], []),
    ],
)
def test_a_command_line_is_split_as_by_getopt_long(line, given, words):
    parsed = getopt.parse(line.split(), FLAGS)
    assert ([each[:2] for each in parsed.given], parsed.words) == (given, words)


def test_without_permuting_the_options_end_at_the_first_word():
    assert getopt.parse(["-l", "a", "-c", "--"], FLAGS, permute=False).words == ["a", "-c", "--"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--me=1", "ambiguous; possibilities: '--mem' '--mem-per-cpu'"),
        ("--mem_per_cpu=1", "Did you mean --mem-per-cpu"),
        ("--label=1", "doesn't allow an argument"),
        ("--mem", "requires an argument"),
        ("-lc", "requires an argument -- 'c'"),
        ("-z", "invalid option -- 'z'"),
        ("\u2014mem=1", "plain hyphens: --mem=1"),
        ("-\u2013mem=1", "plain hyphens: --mem=1"),
        ("\u2212c4", "plain hyphens: -c4"),
        ("--mem\u2011per\u2011cpu=1", "typographic dash"),
    ],
)
def test_a_wrong_option_is_refused(word, message):
    with pytest.raises(UsageError, match=message):
        getopt.parse([word], FLAGS)


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_no_two_options_of_a_command_share_a_name(command):
    flags = [option.flag for option in options.OPTIONS if command in option.commands]
    names = [name for flag in flags for name in (flag.name, flag.short, *flag.aliases) if name]
    assert len(names) == len(set(names))
