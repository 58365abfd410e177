"""Self-contained HTML pages. Data reaches a page as JSON, and its script shows it only as text."""

import base64
import gzip
import hashlib
import html
import io
import json
from collections.abc import Sequence
from importlib.resources import files

import PIL.Image

_FRAME = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script id="data" type="text/plain">{data}</script>
<script id="photos" type="text/plain">{photos}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def render(
    owner: str,
    names: Sequence[str],
    title: str,
    data: object,
    photos: Sequence[str] = (),
    *,
    connects: bool = False,
) -> str:
    """Builds a page from the shared files, and the named ones in the `owner` package's `static`.

    The last name also has a style sheet. `photos` come from `data_url`.
    """

    def joined(suffix: str, own: Sequence[str]) -> str:
        parts = [files(owner) / "static" / f"{name}.{suffix}" for name in own]
        return "\n".join(p.read_text("utf-8") for p in (files() / f"shared.{suffix}", *parts))

    script = joined("js", names)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{script_hash}'" + ("; connect-src 'self'" if connects else "")
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4, mtime=0)
    return _FRAME.format(
        policy=policy,
        title=html.escape(title),
        style=joined("css", names[-1:]),
        data=base64.b64encode(packed).decode(),
        photos="\n".join(photos),
        script=script,
    )


def data_url(picture: PIL.Image.Image, side: int, quality: int = 80) -> str:
    small, buffer = picture.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info.clear()
    small.save(buffer, "JPEG", quality=quality, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
