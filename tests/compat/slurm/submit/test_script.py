"""Reading batch scripts as people write and save them, and `shoal slurm explain`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import to_builtins

from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit.explain import explain
from shoal.compat.slurm.submit.script import read_header

CASES = Path(__file__).parents[5] / "shared" / "cases" / "sbatch"
CLEAN = "#!/bin/bash\n#SBATCH --job-name='a b' -c 2\n#SBATCH --time=1:00:00\ntrue\n"


def header(lines):
    return read_header(f"#!/bin/sh\n{lines}\n".encode())


@pytest.mark.skipif(not CASES.exists(), reason="../shared/cases/sbatch is absent")
def test_real_headers_ask_for_what_is_expected():
    cases = json.loads((CASES / "expected.json").read_text())
    assert len(cases) >= 30
    for name, expected in cases.items():
        script = (CASES / name).read_bytes()
        if "refused" in expected:
            with pytest.raises(UsageError, match=r"line \d"):
                explain(script)
        else:
            found = to_builtins(explain(script))
            assert {field: found[field] for field in expected} == expected, name


@pytest.mark.parametrize(
    ("lines", "given"),
    [
        ('#SBATCH -J a"b c"d', ["ab cd"]),
        ("#SBATCH -J 'a#\"b' # it's a note", ['a#"b']),
        (r"#SBATCH -J a\ b\#", ["a b#"]),
        ("#SBATCH --array=1#-10", ["1"]),
        ("#SBATCH\t-o\t~/$X.out  -C ''", ["~/$X.out", ""]),
        (
            "#SBATCH--time=5\n\n  # a note\n##SBATCH -n 2\n# SBATCH -n 3\n#SBATCH -n\n#SBATCH 4",
            "54",
        ),
        ("#SBATCH -J caf\u00e9\u2013d\u2019or", ["caf\u00e9\u2013d\u2019or"]),
        ("#SBATCH -n 1\ncat <<'END'\n#SBATCH -n 2\nEND", ["1"]),
    ],
)
def test_the_words_of_directives(lines, given):
    found = header(lines)
    assert ([each.value for each in found.given], found.warnings) == (list(given), [])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("\n", "\r\n").encode(), "line 1: .*DOS line breaks.*dos2unix"),
        (CLEAN.replace("true\n", "true\r\n").encode(), "line 4: .*DOS line breaks"),
        (CLEAN.replace("\n", "\r").encode(), "line 1: .*ends in CR"),
        (CLEAN.replace("2\n", "2\r").encode(), "line 2: .*ends in CR"),
        (CLEAN.encode("utf-8-sig"), "line 1: .*byte-order mark.*without BOM"),
        (CLEAN.encode("utf-16"), "line 1: .*UTF-16"),
        (CLEAN.encode() + b"\0", "line 5: .*NUL"),
        (f"\n{CLEAN}".encode(), "before the #! on line 2"),
        (CLEAN.partition("\n")[2].encode(), "Add #!/bin/bash"),
        (CLEAN.replace("--time", "\u2013time").encode(), "line 3: .*plain hyphens: --time"),
        (CLEAN.replace("-c 2", "-c\u00a02").encode(), "line 2: .*U\\+00A0"),
        (CLEAN.replace("'a b'", "\u201cab\u201d").encode(), "line 2: .*typographic quote"),
        (CLEAN.replace("b'", "b").encode(), "line 2: Unmatched `'`"),
        (CLEAN.replace("time=", "time = ").encode(), "line 3: .*'1:00:00' is no option"),
        (CLEAN.replace("1:00:00", "1\u201300").encode(), "line 3: .*--time.*typographic dash"),
        (CLEAN.replace("-c 2", "hetjob").encode(), "line 2: .*heterogeneous"),
        (CLEAN.replace("-c 2", "--image=x").encode(), "line 2: .*the wrong software"),
        (CLEAN.replace("-c 2", "-H " * 20_000).encode(), "line 2: .*at most"),
        (CLEAN.replace("-c 2", "\n" * 60_000).encode(), "before its first command"),
        (b" \n", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_line_and_the_cure(saved, message):
    with pytest.raises(UsageError, match=message):
        explain(saved)


def test_a_comment_need_not_be_utf_8():
    assert explain(CLEAN.replace("-c 2", "-c 2 # caf\u00e9").encode("cp1252")).cpus_per_task == 2


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ("set -e\n#SBATCH -n 2\n#SBATCH -c 2", "lines 3, 4 is ignored"),
        ("cat <<END\n#SBATCH -n 1\nEND\n#SBATCH -n 2", "on line 5 is ignored"),
        ("\u00a0\n#SBATCH -n 2", "'\\xa0' on line 2"),
        ("  #SBATCH -n 2", "line 2 is ignored"),
        ("#sbatch -n 2", "line 2 is ignored"),
        ("SBATCH -n 2", "line 2 is ignored"),
        ("# SBATCH -n 2\n# SBATCH -c 2", "lines 2, 3 is ignored"),
        ("#PBS -l nodes=2", "#PBS or #BSUB on line 2"),
        ("#SBATCH --mail-user\n#SBATCH --ntasks=2", "--mail-user takes '--ntasks=2' as its value"),
    ],
)
def test_an_option_that_slurm_would_lose_is_warned_of(lines, warning):
    found = header(lines)
    assert "ntasks" not in [each.name for each in found.given]
    assert [warning in each for each in found.warnings] == [True]


def test_explain_needs_no_cluster_and_exits_2_on_a_refusal(tmp_path):
    def run(text, *flags):
        command = [sys.executable, "-m", "shoal", "slurm", "explain", "-", *flags]
        env = {"SHOAL_HOME": str(tmp_path), "SBATCH_TIMELIMIT": "1"}
        return subprocess.run(command, input=text, env=env, capture_output=True, text=True)

    assert json.loads(run(CLEAN, "--json").stdout)["time_limit_s"] == 3600
    shown = run(CLEAN.replace("-c 2", "-n 8 --mem=0 -a 0-99%4 --tmp=1G"))
    assert "nodes            1 (depends on the cluster's nodes)\n" in shown.stdout
    assert "array            0-99%4\n" in shown.stdout
    assert "--tmp is ignored" in shown.stderr
    refused = run("true\n", "--json")
    assert refused.returncode == 2
    assert json.loads(refused.stdout)["refused"] in refused.stderr
