"""Attention maps: pooling by hand, weights against transformers, geometry, and the page."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support.browser import opened
from tests.support.data import chat, encoded, photo
from tests.support.engines import to_rounding
from tests.support.oracle import LlavaOracle
from tests.support.runs import saved_run
from tests.support.scoring import command
from volcano_ray import Image, Replica
from volcano_ray.engine.scheduling.plan import ImageRows
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.prompt import Tile
from volcano_ray.report.attention import SIDE, Attention, LayerPool, attention_of


def test_pooling_by_hand():
    # One column. For token 0, heads 0 to 3 have the layers' values below; the others scale them.
    by_layer = torch.tensor([[1.0, 9, 0, 2], [5, 0, 0, 2], [3, 3, 3, 2], [7, 6, 0, 8]])
    pool = LayerPool([1])
    for heads in by_layer:
        column = heads[:, None] * torch.tensor([1.0, 3.0, 2.0])
        pool.add(torch.stack([torch.full_like(column, 99), column], -1))
    # The heads' top three layers average 5, 6, 1 and 4. Their top three average 5.
    assert pool.pooled().tolist() == [[5], [15], [10]]
    attention = Attention(list("abc"), pool.pooled(), ())
    assert (attention.over_tokens(2).tolist(), attention.over_tokens(3).tolist()) == ([12.5], [10])


def test_the_weights_are_transformers(llava, llava_folder):
    asked, text, oracle = (
        chat(photo(0), "What is it?"),
        "A red dog runs.",
        LlavaOracle(llava_folder),
    )
    ours = asyncio.run(attention_of(llava.generator, asked, text))
    ids, pixels = oracle.inputs(asked)
    answer = oracle.pieces.encode(text)
    oracle.model.set_attn_implementation("eager")
    with torch.no_grad():
        output = oracle.model(
            torch.tensor([ids + answer]), pixel_values=pixels, output_attentions=True
        )
    first = ids.index(32000)
    weights = torch.cat(output.attentions)[:, :, len(ids) - 1 : -1, first : first + 576]
    theirs = weights.mean(0).topk(3, 0).values.mean(0)  # it has two layers
    assert "".join(ours.tokens) == text
    np.testing.assert_allclose(ours.weights, theirs, atol=1e-6, rtol=1e-3)


def marker_s_place(replica, size, corner):
    """Where on the photo the image's positions change most, when a marker is added to it."""
    plain = PIL.Image.new("RGB", size, "grey")
    marked, (x, y) = plain.copy(), (round(at * side) for at, side in zip(corner, size, strict=True))
    marked.paste("red", (x - 12, y - 12, x + 12, y + 12))
    engine, features = replica.generator, []
    for picture in (plain, marked):
        tiles = [p for p in engine.family.lay_out(Image(encoded(picture))) if isinstance(p, Tile)]
        patches = [ImageRows(n * tile.length, tile, 0, tile.length) for n, tile in enumerate(tiles)]
        ids = np.zeros(sum(tile.length for tile in tiles), np.int32)
        embed = torch.inference_mode()(lambda r, i=ids, p=patches: features.extend(r.embed(i, p)))
        asyncio.run(engine.core.when_idle(embed))
    change = (features[1] - features[0]).norm(dim=1).numpy()
    painted = Attention([], change[None], tiles).on_photo(change)
    row, column = (np.argwhere(painted == painted.max()).mean(0) + 0.5) / SIDE
    return column, row


@pytest.mark.parametrize(
    ("size", "corner"), [((640, 240), (0.94, 0.06)), ((240, 640), (0.06, 0.94))]
)
def test_a_marker_maps_to_its_corner(llava, smolvlm, monkeypatch, size, corner):
    # A trained tower's layers spread a marker everywhere. The patches and their shuffle remain.
    encoder = smolvlm.generator.core.runner.tiles.encode.vision.encoder
    monkeypatch.setitem(encoder._modules, "layers", torch.nn.ModuleList())
    assert marker_s_place(llava, size, corner) == pytest.approx(corner, abs=0.08)
    assert marker_s_place(smolvlm, size, corner) == pytest.approx(corner, abs=0.08)


def test_a_crop_and_tiles_keep_their_place(llava_folder, smolvlm):
    cropping = Replica(llava_folder, aspect="crop", dtype="float32", device="cpu")
    assert marker_s_place(cropping, (640, 240), (0.65, 0.1)) == pytest.approx((0.65, 0.1), abs=0.05)
    settings = replace(smolvlm.settings, tiles=True)
    picture = PIL.Image.new("RGB", (640, 240), "black")
    picture.paste("white", (590, 10, 610, 30))
    pieces = family_of(open_checkpoint(settings), settings).lay_out(Image(encoded(picture)))
    tiles = [piece for piece in pieces if isinstance(piece, Tile)]
    light = np.concatenate(
        [t.pixels[0].reshape(8, 64, 8, 64).mean((1, 3)).ravel() + 1 for t in tiles]
    )
    rows, columns = np.nonzero(Attention([], light[None], tiles).on_photo(light) > light.max() / 2)
    assert len(tiles) == 9
    assert (columns.mean() / SIDE, rows.mean() / SIDE) == pytest.approx(
        (600 / 640, 20 / 240), abs=0.03
    )


def test_the_page_shows_each_token_s_map_and_its_text_as_text(hostile, hostile_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(photo(0, (50, 120)).data)
    question = "Is there a dog?</title><script>ran=1</script> $\\x$"
    flags = ["--model", hostile_folder, "--dtype", "float32", "--max-new-tokens", 9]
    found = command("explain", tmp_path / "a.png", question, "--out", tmp_path / "map.html", *flags)
    assert found["trace"] == to_rounding(
        hostile.ask(tmp_path / "a.png", question, mode="volcano", max_new_tokens=9).trace
    )
    assert PIL.Image.open(found["png"]).width > 1000
    with opened((tmp_path / "map.html").as_uri()) as page:
        assert page.inner_text("h1") == question
        assert (
            page.locator(".map").first.bounding_box()["height"] < 0.6 * page.viewport_size["height"]
        )
        assert page.locator(".said").first.text_content() == found["trace"]["initial"]
        assert "<script>" in found["trace"]["initial"]
        drawn, pictures = "canvas => canvas.toDataURL()", set()
        for token in page.locator(".said").first.locator(".token").all()[:3]:
            token.hover()
            assert token.text_content().strip() in page.locator("figcaption").first.text_content()
            pictures.add(page.locator("canvas").first.evaluate(drawn))
        page.hover("h1")
        assert len(pictures - {page.locator("canvas").first.evaluate(drawn)}) == 3
    chosen = ["--tokens", "script, zebra", "--out", tmp_path / "map.html"]
    assert command("explain", tmp_path / "a.png", question, *chosen, *flags)["not_found"] == [
        "zebra"
    ]
    with pytest.raises(ValueError, match="would be written over"):
        command("explain", tmp_path / "a.png", "Why?", "--out", tmp_path / "a.html", *flags)


def test_a_run_gives_the_mean_of_its_accepted_cases(toy, toy_folder, tmp_path):
    rows, singly = [], []
    for number in range(3):
        (tmp_path / f"{number}.png").write_bytes(photo(number).data)
        rows.append({"image": f"{number}.png", "text": "Is there a dog?", "label": "no"})
    (tmp_path / "pope.json").write_text(json.dumps(rows))
    asked = "Is there a dog?\nAnswer the question using a single word or phrase."
    settings = {"mode": "volcano", "max_new_tokens": 6, "decide": "none"}
    traces = [toy.ask(tmp_path / row["image"], asked, **settings).trace for row in rows]
    traces[2]["rounds"][0]["decision"] = "kept"
    run = saved_run(
        tmp_path / "run",
        "pope",
        {"data": tmp_path / "pope.json"},
        traces,
        model=str(toy_folder),
        dtype="float32",
    )
    for row in rows[:2]:
        flags = [
            "--model",
            toy_folder,
            "--dtype",
            "float32",
            "--max-new-tokens",
            6,
            "--out",
            tmp_path / "one.png",
        ]
        singly.append(command("explain", tmp_path / row["image"], asked, *flags))
    found = command("explain", "--run", run)
    assert (found["cases"], found["html"]) == (2, f"{run}/attention.html")
    for stage in ("initial answer", "feedback"):
        for figure in ("amount", "coverage"):
            assert found[stage][figure] == pytest.approx(
                np.mean([each[stage][figure] for each in singly])
            )
    with opened((run / "attention.html").as_uri()) as page:
        assert page.locator("canvas").count() == 2
