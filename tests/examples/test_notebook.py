from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parent.parent.parent


def test_the_notebook_runs_and_draws_the_report():
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": ROOT / "docs"}}).execute()
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert sum("<iframe" in (page := each.get("text/html", "")) and "val_accuracy" in page for each in shown) == 1
    assert float(shown[-1]["text/plain"]) > 0.85
