"""The README's script and the digits script, as a user runs them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

from tests.e2e.test_docs import ROOT, samples


def printed_by(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_readmes_script(tmp_path):
    (tmp_path / "tune.py").write_text(samples(ROOT / "README.md")[0])
    units, report = re.fullmatch(r"\{'units': (\d+)\} (.+)\n", printed_by("tune.py", tmp_path)).groups()
    assert f'"values":{{"units":{units}}}' in Path(report).read_text("utf-8")


def test_the_digits_script(tmp_path, monkeypatch, capsys, warm):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "pipelines/script/digits.py"), run_name="__main__")
    assert float(capsys.readouterr().out.rpartition("Validation accuracy:")[2]) > 0.85
