"""Has `InteractiveContext.show` draw a search's report."""

from __future__ import annotations

import html

from tfx import types
from tfx.orchestration.experimental.interactive import visualizations
from tfx.types import standard_artifacts


class SearchVisualization(visualizations.ArtifactVisualization):  # type: ignore[misc]
    """The notebook view of a `tuner_results` artifact."""

    ARTIFACT_TYPE = standard_artifacts.TunerResults

    def display(self, artifact: types.Artifact) -> None:
        from IPython import display

        from tfx_flock.report import page, sources, table

        try:
            report = html.escape(page.render(sources.search(artifact)))
        except sources.OnlyRows:
            display.display(table.load_search(artifact).dropna(axis=1, how="all"))
            return
        # The frame keeps the page's scripts and styles away from the notebook's.
        frame = f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" srcdoc="{report}"></iframe>'
        display.display(display.HTML(f"<div>{frame}</div>"))


def register() -> None:
    registry = visualizations.get_registry()
    if registry.get_visualization(standard_artifacts.TunerResults.TYPE_NAME) is None:
        registry.register(SearchVisualization)
