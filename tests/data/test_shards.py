"""Inputs of several files, and reading on from the middle of each kind."""

import csv
import gzip
import io
import json
import tarfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.chunks import small_chunks
from tests.support.data import photo
from volcano_ray import InputError
from volcano_ray.core import storage
from volcano_ray.data.questions import Questions
from volcano_ray.data.user_input import UserInput, check_images_found

ROWS = [
    {"id": f"r{n}", "image": f"{n % 4}.png", "question": f'Is "é{n}"\nthere,\n\nor 猫?'}
    for n in range(23)
]
KINDS = ["jsonl", "json", "csv", "parquet", "xlsx", "tar", "jsonl.gz", "csv.gz", "tar.gz"]


def tar_of(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind, buffer = path.name.split(".")[1], io.BytesIO()
    table = [list(ROWS[0]), *(list(row.values()) for row in rows)]
    if kind == "jsonl":
        buffer.write("".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows).encode())
    elif kind == "json":
        buffer.write(json.dumps(rows, ensure_ascii=False, indent=1).encode("utf-8-sig"))
    elif kind == "csv":
        csv.writer(text := io.StringIO()).writerows([[], *table[:9], [], *table[9:]])
        buffer.write(text.getvalue().encode("utf-8-sig"))
    elif kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), buffer, row_group_size=7)
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(buffer)
    else:
        long = "folder/" * 20  # takes a header of its own
        buffer.write(tar_of((f"{long}{r['id']}.json", json.dumps(r).encode()) for r in rows))
    path.write_bytes(
        gzip.compress(buffer.getvalue()) if path.suffix == ".gz" else buffer.getvalue()
    )
    return str(path)


def rows_of(*inputs, **options):
    questions = Questions.of(UserInput(*map(str, inputs), **options))
    return [{"id": sample.id, **sample.columns} for sample in questions.samples]


@pytest.mark.parametrize("kind", KINDS)
def test_each_chunk_reads_the_same_from_its_own_position(tmp_path, monkeypatch, kind):
    small_chunks(monkeypatch)
    files = [save(tmp_path / f"a.{kind}", ROWS[:12]), save(tmp_path / f"b.{kind}", ROWS[12:])]
    assert rows_of(*files) == ROWS
    chunks = list((source := UserInput(*files)).chunks())
    assert [len(chunk.samples) for chunk in chunks] == [5, 5, 5, 5, 3]
    for at, chunk in enumerate(chunks):
        later = [(c.samples, c.places, c.end) for c in source.chunks(chunk.start)]
        assert later == [(c.samples, c.places, c.end) for c in chunks[at:]]


def test_files_a_folder_and_a_pattern_give_the_same_rows(tmp_path):
    names = ["a.jsonl", "b.jsonl.gz", "b/c.jsonl", "empty.jsonl"]
    parts = [ROWS[:3], ROWS[3:9], ROWS[9:], []]
    files = [save(tmp_path / name, rows) for name, rows in zip(names, parts, strict=True)]
    for other in ("_metadata.json", "out/answers.jsonl"):
        save(tmp_path / other, ROWS)
    (tmp_path / "out/run.json").write_text('{"tool": "volcano-ray"}')
    assert rows_of(*files) == rows_of(tmp_path) == ROWS
    assert rows_of(f"{tmp_path}/[ab].*", f"file://{tmp_path}/*/c.*") == ROWS
    assert rows_of(tmp_path, limit=4) == ROWS[:4]
    images = [sample.images for sample in Questions.of(UserInput(*files)).samples]
    assert (images[0], images[9]) == ((f"{tmp_path}/0.png",), (f"{tmp_path}/b/1.png",))


def test_rows_with_no_id_are_numbered_through_the_shards(tmp_path):
    files = [save(tmp_path / f"{n}.jsonl", [{"question": "Why?"}] * 2) for n in range(2)]
    assert [row["id"] for row in rows_of(*files)] == [0, 1, 2, 3]


def test_a_folder_with_photos_and_a_question_is_a_folder_of_photos(tmp_path):
    save(tmp_path / "one/labels.csv", ROWS)
    (tmp_path / "two").mkdir()
    for name in ("one/a.png", "two/a.png"):
        (tmp_path / name).write_bytes(b"")

    def ids(*inputs):
        return [row["id"] for row in rows_of(*inputs, question="Why?")]

    assert ids(tmp_path / "one") == ["a.png"]
    assert ids(tmp_path / "one", tmp_path / "two") == ["one/a.png", "two/a.png"]
    assert ids(f"{tmp_path}/*/*.png") == ["one/a.png", "two/a.png"]
    assert rows_of(tmp_path / "one") == ROWS


def test_a_walk_in_pages_is_the_sorted_listing(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_NAMES_AT_ONCE", 2)
    names = ["a.b", "a/z", "a/y/x", "a0", "a-", "b/c", "B", "é"]
    for name in [*names, ".git/x", "a/.x"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(storage.walk(str(tmp_path))) == sorted(names)


def test_a_webdataset_s_members_become_columns(tmp_path):
    members = {
        "./s/001.JPG": photo(1).data,
        "./s/001.json": b'{"question": "Who?", "image": "from.jpg", "width": 3}',
        "./s/._001.JPG": b"macOS",
        "./s/002.png": photo(2).data,
        "./s/002.txt": "A café\n".encode(),
        "./s/002.npy": b"\xff",
    }
    (tmp_path / "a.tar").write_bytes(tar_of(members.items()))
    questions = Questions.of(UserInput(str(tmp_path), question="Why?"))
    assert [(s.id, s.columns, questions.locate(*s.images)) for s in questions.samples] == [
        ("s/001", {"question": "Who?", "input_image": "from.jpg", "width": 3}, photo(1).data),
        ("s/002", {"question": "Why?", "npy": b"\xff", "txt": "A café"}, photo(2).data),
    ]


@pytest.mark.parametrize("kind", ["tar", "jsonl.gz", "tar.gz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    save(file := tmp_path / f"a.{kind}", ROWS)
    whole = file.read_bytes()
    for length in (2048, 2048 + 1536, 2048 + 100) if kind == "tar" else (len(whole) // 2,):
        file.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"cannot read {file}"):
            rows_of(file)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["."], "types .csv, .jsonl: name those with the questions"),
        (["*.parquet"], "no file matches"),
        (["a.csv", "*.csv"], "a.csv is among the inputs twice"),
        (["a.csv", "b.jsonl"], r"b.jsonl, line 1: the id 'r0' is already used at .*a.csv, line 3"),
        (["a.csv", "c.jsonl"], "c.jsonl has no `image` column"),
    ],
)
def test_inputs_that_do_not_fit_together_are_refused(tmp_path, inputs, cause):
    save(tmp_path / "a.csv", ROWS)
    save(tmp_path / "b.jsonl", ROWS)
    save(tmp_path / "c.jsonl", [{"photo": "a.png", "question": "Why?"}])
    with pytest.raises(InputError, match=cause):
        rows_of(*(tmp_path / name for name in inputs))


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    small_chunks(monkeypatch)
    chunks = UserInput(save(tmp_path / "a.jsonl", ROWS)).chunks()
    next(chunks)
    save(tmp_path / "a.jsonl", ROWS[1:])
    with pytest.raises(InputError, match="has changed while it was being read"):
        list(chunks)


@pytest.mark.parametrize(
    ("images", "is_refused"),
    [
        (["a.png", "b.png"], True),
        (["a.png", "here.png"], False),
        (["a.png", "https://127.0.0.1/b.png"], False),
        (["/only/on/workers.png"], False),
        ([None], False),
    ],
)
def test_a_forgotten_folder_of_images_is_noticed(tmp_path, images, is_refused):
    (tmp_path / "here.png").touch()
    source = UserInput(save(tmp_path / "a.jsonl", [{"image": i, "question": "?"} for i in images]))
    try:
        said = check_images_found(next(source.chunks()), source.roots) or ""
    except InputError as error:
        said = str(error)
    assert ("a.png does not exist: give the folder of photos with --images" in said) == is_refused
