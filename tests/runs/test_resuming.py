"""What is found from a run folder, on inputs of several chunks. No Ray runs here."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest
from pyarrow import parquet

from tests.data.test_shards import ROWS, save
from tests.support.chunks import METHOD, MODEL, echo_rows, small_chunks
from tests.support.cluster import answers_in
from tests.support.data import ROOT, photo
from volcano_ray import InputError, VolcanoError
from volcano_ray.batch.run import folder_for
from volcano_ray.core import storage
from volcano_ray.data.user_input import UserInput
from volcano_ray.runs import changes, identity, repeats
from volcano_ray.runs.answers import write_answers
from volcano_ray.runs.failures import Failures
from volcano_ray.runs.parts import merge_parts

OLD_NAME = "run-m-direct-36f3e8af"  # as 0.1.0 named and wrote it, with two rows failed


@pytest.fixture
def file(tmp_path, monkeypatch):
    small_chunks(monkeypatch)
    (tmp_path / "in").mkdir()
    for number in range(4):
        (tmp_path / f"in/{number}.png").write_bytes(photo(number).data)
    save(tmp_path / "in/a.jsonl", ROWS)
    return tmp_path / "in/a.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_whole(out, rows=ROWS):
    assert write_answers(str(out)).summary()["failed"] == 0
    assert [(row["id"], row["image"], row["answer"]) for row in answers_in(out)] == [
        tuple(row.values()) for row in rows
    ]


@pytest.mark.parametrize("seed", range(5))
def test_each_row_is_asked_once_wherever_the_run_is_stopped(file, out, seed):
    draw, asked = random.Random(seed), []
    while rows := echo_rows(out, file, blocks=draw.randint(1, 4)):
        asked += rows
        merge_parts(str(out), draw.choice(rows) // 5 * 5)
    assert sorted(asked) == list(range(len(ROWS)))
    assert_whole(out)


def test_a_run_never_mixes_int8_with_exact_weights():
    exact, int8 = (
        identity.identify("run", replace(MODEL, endpoint=None, revision="1", quantize=each), {})
        for each in (None, "int8")
    )
    assert identity.differences(exact, int8) == ["--quantize was None and is now 'int8'"]
    assert identity.differences(int8, exact) == ["--quantize was 'int8' and is now None"]
    assert identity.run_location(None, exact) != identity.run_location(None, int8)


def test_failed_rows_come_last_and_their_latest_error_stands(file, out):
    (image := file.with_name("1.png")).unlink()
    first = echo_rows(out, file, blocks=4)
    failed, untried = [row for row in first if row % 4 == 1], set(range(23)) - set(first)
    again = echo_rows(out, file)
    assert (set(again[: len(untried)]), again[len(untried) :]) == (untried, failed)
    assert write_answers(str(out)).failures.commonest(3) == [(6, f"image not found: {image}")]
    image.write_bytes(photo(1).data)
    assert echo_rows(out, file) == list(range(1, 23, 4))
    assert_whole(out)


def test_a_part_twice_or_damaged_gives_no_row_twice_and_loses_none(file, out):
    echo_rows(out, file)
    first, *_, last = sorted(out.glob("parts/*"))
    shutil.copy(first, first.with_name(f"{first.stem}-again.parquet"))
    lost = parquet.read_table(last)["row"].to_pylist()
    last.write_bytes(last.read_bytes()[:50])
    with pytest.raises(VolcanoError, match=f"lost the answers of {len(lost)} rows"):
        write_answers(str(out))
    assert echo_rows(out, file) == lost
    assert_whole(out)


@pytest.mark.parametrize(
    ("rows", "blocks", "cause"),
    [
        ([*ROWS[:7], ROWS[7] | {"question": "?"}, *ROWS[8:]], 4, r"differs at row 8 \(id r7\)"),
        ([*ROWS[:22], ROWS[22] | {"question": "?"}], 4, "first 10 rows are the same, but not"),
        (ROWS[:7], 4, "had over 10 rows and now has 7"),
        (ROWS[:20], None, "had 23 rows and now has 20"),
        ([*ROWS, ROWS[0] | {"id": "new"}], None, "had 23 rows and now has 24"),
    ],
)
def test_a_changed_input_is_refused_and_the_folder_stays_as_it_was(file, out, rows, blocks, cause):
    echo_rows(out, file, blocks=blocks, with_digest=True)
    before = contents(out)
    save(file, rows)
    with pytest.raises(InputError, match=cause):
        echo_rows(out, file)
    assert contents(out) == before
    save(file, ROWS)
    echo_rows(out, file)
    assert_whole(out)


@pytest.mark.parametrize(("name", "is_refused"), [("a.jsonl", "row 7"), ("2.png", "2.png has")])
def test_a_change_that_keeps_size_and_time_is_refused(file, out, name, is_refused):
    echo_rows(out, file, blocks=4)
    before = (path := file.with_name(name)).stat()
    path.write_bytes(path.read_bytes().replace(b'"r6"', b'"R6"').replace(b"IEND", b"iEND"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=is_refused):
        echo_rows(out, file)


@pytest.fixture
def bucket(s3):
    for number in range(4):
        storage.write_file(f"s3://bucket/{number}.png", [photo(number).data])
    return "s3://bucket"


@pytest.mark.parametrize("is_in_rows", [False, True])
def test_an_image_replaced_in_a_bucket_is_refused(file, out, bucket, monkeypatch, is_in_rows):
    if is_in_rows:
        save(file, [row | {"image": f"{bucket}/{row['image']}"} for row in ROWS])
    options, read, load = {} if is_in_rows else {"images": bucket}, [], changes.load_image
    monkeypatch.setattr(changes, "load_image", lambda path: read.append(path) or load(path))
    done = echo_rows(out, file, blocks=4, **options) + echo_rows(out, file, blocks=1, **options)
    assert not read
    storage.write_file(image := f"{bucket}/2.png", [photo(7).data + b"longer"])
    with pytest.raises(InputError, match=f"{image} has changed"):
        echo_rows(out, file, **options)
    storage.write_file(image, [photo(2).data])
    assert sorted(done + echo_rows(out, file, **options)) == list(range(len(ROWS)))
    assert set(read) == {image}


def test_a_bucket_s_image_that_was_saved_with_no_stamp_is_not_read(file, out, bucket, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("tests.support.runs.image_stamp", lambda _: 0)
        echo_rows(out, file, images=bucket)
    storage.write_file(f"{bucket}/2.png", [b"another"])
    assert echo_rows(out, file, images=bucket) == []


@pytest.mark.parametrize("with_digest", [False, True])
def test_a_copy_of_the_input_and_its_images_resumes(file, out, tmp_path, with_digest):
    done = echo_rows(out, file, blocks=4, with_digest=with_digest)
    shutil.copytree(file.parent, tmp_path / "copy")
    shutil.rmtree(file.parent)
    assert len(done + echo_rows(out, tmp_path / "copy/a.jsonl")) == len(ROWS)
    assert_whole(out)


def test_the_same_rows_in_other_files_resume_from_their_new_positions(file, out):
    done = echo_rows(out, file, blocks=5)
    shards = save(file.with_name("b.csv"), ROWS[:8]), save(file.with_name("c.csv"), ROWS[8:])
    done += echo_rows(out, *shards, blocks=2)
    assert sorted(done + echo_rows(out, *shards)) == list(range(len(ROWS)))
    assert_whole(out)


@pytest.mark.parametrize("mended", [ROWS, ROWS[:17] + ROWS[18:]])
def test_an_id_repeated_late_is_named_and_the_mended_input_resumes(file, out, mended):
    save(file, [*ROWS[:17], ROWS[17] | {"id": "r6"}, *ROWS[18:]])
    for _ in range(2):
        with pytest.raises(InputError, match="line 18: the id 'r6' is already used at row 7 of"):
            echo_rows(out, file)
    save(file, mended)
    assert min(echo_rows(out, file)) == 15
    assert_whole(out, mended)


def test_ids_whose_hashes_are_equal_are_not_repeats(file, out, monkeypatch):
    hashed = set()
    monkeypatch.setattr(repeats, "hash", lambda id: hashed.add(id) or len(id), raising=False)
    echo_rows(out, file)
    assert hashed == {row["id"] for row in ROWS}
    assert_whole(out)


def test_a_folder_with_only_failures_takes_another_run(file, out):
    assert len(echo_rows(out, file, images=str(out))) == len(ROWS)
    save(file, ROWS[:8])
    assert len(echo_rows(out, file, method=replace(METHOD, seed=1))) == 8
    assert_whole(out, ROWS[:8])


def test_a_name_that_is_not_unicode_is_saved(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/caf\udce9.png").write_bytes(photo(0).data)
    assert echo_rows(out, tmp_path / "in", question="Why?") == [0]
    assert echo_rows(out, tmp_path / "in", question="Why?") == []
    write_answers(str(out))
    assert answers_in(out)[0]["id"] == "caf\udce9.png"


def default_location(file, **options):
    head = next((source := UserInput(str(file), **options)).chunks())
    manifest = identity.describe("run", MODEL, METHOD, source, head)
    return folder_for(None, manifest, source, head)


def test_distant_folders_with_the_same_file_names_are_different_runs(file):
    def location(images):
        return default_location(file, images=images)

    assert location("s3://photos/monday") != location("s3://photos/tuesday")
    assert location(str(file.parent)) == location(str(file.parent.parent))


@pytest.mark.parametrize("chunk_rows", [5, 100])
def test_a_folder_of_format_1_is_found_and_resumed(tmp_path, monkeypatch, chunk_rows):
    small_chunks(monkeypatch, chunk_rows)
    monkeypatch.setenv("HOME", str(tmp_path))
    runs = shutil.copytree(ROOT / "tests/format_1", tmp_path / "volcano-ray/runs")
    file, out = runs / "questions.jsonl", runs / OLD_NAME
    old, before = answers_in(out), contents(out)
    assert default_location(file) == str(out)
    with pytest.raises(
        InputError, match=r"--seed was 0 and is now 1\n.*had 12 rows and now has 11"
    ):
        echo_rows(out, file, limit=11, method=replace(METHOD, seed=1))
    assert contents(out) == before
    assert echo_rows(out, file, blocks=0) == []
    write_answers(str(out))
    assert (out / "answers.jsonl").read_bytes() == before[out / "answers.jsonl"]
    assert default_location(file) == str(out)
    assert echo_rows(out, file) == [4, 9]
    write_answers(str(out))
    assert [row for row in answers_in(out) if row not in old] == [
        answers_in(out)[n] for n in (4, 9)
    ]
    assert json.loads((out / "run.json").read_text())["format"] == 2
    (runs / "2.png").write_bytes(photo(7).data)
    with pytest.raises(InputError, match=r"2\.png has changed"):
        echo_rows(out, file)


def test_errors_that_differ_only_in_paths_and_numbers_have_one_cause():
    missing = [f"image not found: /my photos/{name}.jpg" for name in "abc"]
    long = [f"the prompt is too long: {n:,} tokens" for n in (900, 5000)]
    (failures := Failures()).add([long[0], *missing, long[1], "the row has no question"])
    assert failures.commonest(2) == [(3, missing[0]), (2, long[0])]
