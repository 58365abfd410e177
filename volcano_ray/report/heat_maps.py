"""An explanation as a page on which each token shows its map, and as a picture."""

import base64
import io
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from volcano_ray.core import pages
from volcano_ray.report.attention import SIDE
from volcano_ray.report.explain import SATURATION, Explanation, Panel

_COLOURS = colormaps["inferno"]
_OPACITY = 0.62  # of a map over a photo


def as_html(explanation: Explanation) -> bytes:
    def levels(values: np.ndarray, top: float) -> str:
        return base64.b64encode(
            ((values / top).clip(0, 1) * 255).astype(np.uint8).tobytes()
        ).decode()

    panels = [
        {
            key: getattr(panel, key)
            for key in ("name", "amount", "coverage", "tokens", "amounts", "salient")
        }
        | {"overall": levels(panel.overall, explanation.top)}
        | {"maps": [levels(each, _own_top(each)) for each in panel.maps]}
        for panel in explanation.panels
    ]
    data = {
        "model": explanation.model,
        "panels": panels,
        **explanation.facts,
        "side": SIDE,
        "top": explanation.top,
        "aspect": photo.width / photo.height if (photo := explanation.photo) else 1,
        "opacity": _OPACITY,
        "colours": _COLOURS(range(256), bytes=True).tolist(),
    }
    photos = [pages.data_url(photo, 960)] if photo else []
    return pages.render("volcano_ray.report", ["explain"], explanation.title, data, photos).encode()


def as_png(explanation: Explanation) -> bytes:
    """A row for each stage: all its tokens, then the salient ones."""
    photo = explanation.photo and explanation.photo.copy()
    if photo:
        photo.thumbnail((640, 640))
    shape = np.clip(photo.height / photo.width, 0.4, 1.6) if photo else 1
    across = 1 + max(len(panel.salient) for panel in explanation.panels)
    rows, columns = (2, across) if photo else (1, 2)
    figure = Figure((max(3.2 * columns, 6), rows * (3.2 * shape + 0.9) + 0.5), layout="constrained")
    figure.suptitle(_short(explanation.title, 28 * max(columns, 2)), parse_math=False)
    for stage, panel in zip(
        figure.subfigures(rows, 2 // rows, squeeze=False).flat, explanation.panels, strict=True
    ):
        said = f": {''.join(panel.tokens)}" if panel.tokens else ""
        stage.suptitle(
            _short(panel.name.capitalize() + said, 38 * across), size=10, parse_math=False
        )
        cells = stage.subplots(1, across, squeeze=False)[0]
        for axes in cells:
            axes.set_axis_off()
        for axes, (label, values, top) in zip(cells, _maps(panel, explanation.top), strict=False):
            where: dict[str, Any] = {"extent": (0, 1, 1, 0), "aspect": shape}
            if photo:
                axes.imshow(photo, **where)
            opacity = _OPACITY if photo else 1
            axes.imshow(
                values, _COLOURS, vmin=0, vmax=top, alpha=opacity, interpolation="bilinear", **where
            )
            axes.set_title(label, size=9, parse_math=False)
        key = ScalarMappable(Normalize(0, explanation.top), _COLOURS)
        stage.colorbar(key, ax=cells[0], location="left", shrink=0.7).ax.tick_params(labelsize=7)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _maps(panel: Panel, top: float) -> list[tuple[str, np.ndarray, float]]:
    label = f"all tokens: amount {panel.amount:.2f}, coverage {panel.coverage:.0%}"
    tokens = [(f'"{panel.tokens[at].strip()}"', panel.maps[at]) for at in panel.salient]
    return [(label, panel.overall, top), *((name, each, _own_top(each)) for name, each in tokens)]


def _own_top(values: np.ndarray) -> float:
    return float(np.quantile(values, SATURATION)) or 1.0


def _short(text: str, width: int) -> str:
    return textwrap.shorten(text, width, placeholder=" ...")
