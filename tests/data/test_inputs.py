import base64
import io
import json
import tempfile
import tracemalloc
from unittest.mock import patch
from zipfile import ZipFile

import openpyxl
import PIL.Image
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.chunks import small_chunks
from tests.support.data import photo
from tests.support.processes import python
from volcano_ray import InputError
from volcano_ray.core.chat import Turn
from volcano_ray.data import json_stream
from volcano_ray.data.embedded import Spool
from volcano_ray.data.questions import Questions
from volcano_ray.data.user_input import UserInput
from volcano_ray.runtime.grouping import BlockSize, group

ROWS = [
    {"id": "007", "image": "a.jpg", "question": 'Is it "big", or café?', "note": "NA"},
    {"id": "8", "image": "b c.jpg", "question": "One\ntwo; three", "note": "1.50"},
]
CSV = """id,image,question,note
007,a.jpg,"Is it ""big"", or café?",NA
8,b c.jpg,"One
two; three",1.50
"""
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(mark):
    return CSV.replace('"", or', "\0").replace(",", mark).replace("\0", '"", or')


SAVED = {
    "plain.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": delimited(";"),
    "tabs.tsv": delimited("\t"),
    "blank-rows.csv": "\n,,,\n" + CSV + ",,,\n\n",
    "header.csv": CSV.replace("id,image,question", " ID , Image,QUESTION "),
    "spare-columns.csv": CSV.replace("note\n", "note,,\n").replace("NA\n", "NA,,\n"),
    "spaced.csv": delimited(", "),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
}


def read_questions(location, **options):
    return Questions.of(UserInput(location, **options))


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(tmp_path / name)


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    if name in SAVED:
        saved(tmp_path, name, SAVED[name])
    else:
        parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    questions = read_questions(str(tmp_path / name))
    assert [{"id": sample.id, **sample.columns} for sample in questions.samples] == ROWS
    image = str(tmp_path / "b c.jpg")
    assert questions.samples[1].messages == (Turn("user", "One\ntwo; three", (image,)),)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.csv",
            CSV + "007,c.jpg,Why?,\n",
            r"a.csv, line 5: the id '007' is already used at .*line 2",
        ),
        ("a.csv", "image,question\na.jpg,Red, or blue?\n", "line 2 has 3 cells"),
        ("a.csv", 'image,question\na.jpg,"Red\nb.jpg,Blue\n', "line 2: unexpected end"),
        ("a.csv", "image,question,Question\na,b,c\n", "'question' appears twice"),
        ("a.csv", "\ufeffimage,question\na.jpg,".encode() + b"Caf\xe9?", "line 2 is not utf-8"),
        (
            "a.csv",
            "image,prompt\na.jpg,Why?\n",
            "no `question` or `messages` column, only image, prompt",
        ),
        ("a.csv", "image_path,question\na.jpg,Why?\n", "as in --image-column image_path"),
        ("a.jsonl", LINES + '{"image": oops}', "line 3 column 11"),
        ("a.jsonl", "\n", "holds no rows"),
        ("a.json", "[1]", "item 1 is not a JSON object"),
        ("a.parquet", "junk", "cannot read"),
        ("a.xlsx", "junk", "cannot read"),
        ("a.doc", "junk", "not a file of type"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_questions(saved(tmp_path, name, content))


def test_history_and_messages_make_the_same_conversation(tmp_path):
    url = "data:image/png;base64," + base64.b64encode(photo(0).data).decode()
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "A cow."},
    ]
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [
        history[0],
        {"role": "user", "content": parts},
        history[2],
        {"role": "user", "content": "Why?"},
    ]
    rows = [
        {"image": url, "question": "Why?", "history": h} for h in (history, json.dumps(history))
    ]
    questions = read_questions(
        saved(tmp_path, "a.json", json.dumps([*rows, {"messages": messages}]))
    )
    assert [sample.id for sample in questions.samples] == [0, 1, 2]
    for sample in questions.samples:
        assert sample.system == "Be brief."
        assert sample.with_images(questions.locate).messages == (
            Turn("user", "Hi", (photo(0).data,)),
            Turn("assistant", "A cow."),
            Turn("user", "Why?"),
        )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": ""}, "no question"),
        ({"question": 5}, "must be text"),
        ({"question": "\ud800"}, "not valid Unicode"),
        ({"image": " "}, "image is empty"),
        ({"image": "iVBOR" * 1000}, "Base64 needs"),
        ({"history": "[oops"}, "not valid JSON"),
        ({"history": [{"role": "robot", "content": "Hi"}]}, "not 'robot'"),
    ],
)
def test_a_bad_row_keeps_its_cause_and_spoils_no_other(tmp_path, row, cause):
    rows = [ROWS[0] | row, ROWS[1]]
    bad, good = read_questions(saved(tmp_path, "a.json", json.dumps(rows))).samples
    assert cause in bad.error
    assert good.error is None


def test_a_folder_of_images(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("b.PNG", "inner/a.jpg", "._b.PNG", "notes.txt"):
        saved(tmp_path, name, "")
    samples = read_questions(str(tmp_path), question="Why?").samples
    assert [(sample.id, sample.columns["question"]) for sample in samples] == [
        ("b.PNG", "Why?"),
        ("inner/a.jpg", "Why?"),
    ]
    with pytest.raises(InputError, match="--question"):
        read_questions(str(tmp_path))


def test_an_image_s_questions_stay_in_one_block(tmp_path):
    rows = [{"image": f"{n % 5}.jpg", "question": "Why?"} for n in range(15)]
    questions = read_questions(saved(tmp_path, "a.json", json.dumps(rows)))
    grouped = group(dict(enumerate(questions.samples)), BlockSize(4))
    assert list(grouped) == [
        [0, 5, 10, 1, 6, 11],
        [2, 7, 12, 3, 8, 13],
        [4, 9, 14],
    ]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text(), JSON_VALUES, max_size=3), max_size=4),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_json_is_the_same_wherever_its_reads_end(objects, size, indent):
    lines = "\r\n".join(json.dumps(each, indent=indent) for each in objects)
    with patch.object(json_stream, "_READ", size):
        for text in (lines, json.dumps(objects, indent=indent)):
            items = list(json_stream.JsonStream(io.StringIO(text)).items())
            assert [value for _, _, value in items] == objects
            for at, (mark, _, _) in enumerate(items):
                assert list(json_stream.JsonStream(io.StringIO(text), mark).items()) == items[at:]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_embedded_images_are_never_all_in_memory(tmp_path, monkeypatch, suffix):
    small_chunks(monkeypatch, size=2**20)
    images = (base64.b64encode(bytes([n]) * 300_000).decode() for n in range(200))
    rows = [{"image": f"data:image/png;base64,{image}", "question": "Why?"} for image in images]
    texts = {"jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows)}
    texts["csv"] = "image,question\n" + "".join(f'"{row["image"]}",Why?\n' for row in rows)
    (file := tmp_path / f"rows.{suffix}").write_text(texts[suffix])
    tracemalloc.start()
    count = len(read_questions(str(file)).samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < file.stat().st_size / 3


def test_a_sheet_that_misstates_its_size_is_read_whole(tmp_path):
    book = openpyxl.Workbook()
    for row in (["image", "question"], ["a.jpg", "One_x000D_\ntwo"], ["b.jpg", "Why?"]):
        book.active.append(row)
    book.save(tmp_path / "right.xlsx")
    with ZipFile(tmp_path / "right.xlsx") as right, ZipFile(tmp_path / "a.xlsx", "w") as wrong:
        for name in right.namelist():
            wrong.writestr(name, right.read(name).replace(b'ref="A1:B3"', b'ref="A1:B2"'))
    samples = read_questions(str(tmp_path / "a.xlsx")).samples
    assert [sample.columns["question"] for sample in samples] == ["One\ntwo", "Why?"]
    ZipFile(tmp_path / "empty.xlsx", "w").close()
    with pytest.raises(InputError, match="no whole Excel workbook"):
        read_questions(str(tmp_path / "empty.xlsx"))


def test_images_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(2**31)
    PIL.Image.new("1", (13_000, 13_000)).save(tmp_path / "wide.png")
    PIL.Image.new("1", (14_000, 14_000)).save(tmp_path / "wider.png")
    script = (
        "import resource, sys; from volcano_ray import SampleError\n"
        "from volcano_ray.core import images\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (100 * 2**20,) * 2)\n"
        "for path in sys.argv[1:]:\n"
        "    try: images.decode(images.load_image(path))\n"
        "    except SampleError as error: print(error)"
    )
    said = python("-c", script, *tmp_path.iterdir())
    assert "over the limit of 256 MB" in said
    assert "13000x13000 is over 150,000,000 pixels" in said
    assert "wider.png is over 150,000,000 pixels" in said


def test_a_killed_run_s_images_are_cleared_and_a_live_one_s_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live = Spool()
    name = live.keep(b"live")
    spooling = "from volcano_ray.data.embedded import Spool; s = Spool(); s.keep(b'lost')"
    python("-c", f"{spooling}; import os; os._exit(0)")
    assert len(list(tmp_path.iterdir())) == 2
    later = Spool()
    assert set(tmp_path.iterdir()) == {live.folder, later.folder}
    assert (live.folder / name).read_bytes() == b"live"


def test_a_file_named_like_an_embedded_image_is_a_file(tmp_path):
    rows = [{"image": each, "question": "Why?"} for each in ("data:,x", "sha256:../a.png")]
    questions = read_questions(saved(tmp_path, "a.json", json.dumps(rows)))
    embedded, named = (questions.locate(sample.images[0]) for sample in questions.samples)
    assert (embedded, named) == (b"x", f"{tmp_path}/sha256:../a.png")


def test_a_cell_of_spaces_is_empty_and_a_lone_column_keeps_its_commas(tmp_path):
    file = saved(tmp_path, "a.csv", 'image,question\na.jpg," "\n')
    assert read_questions(file, question="Why?").samples[0].columns["question"] == "Why?"
    file = saved(tmp_path, "a.tsv", "question\nRed, or blue?\n")
    assert read_questions(file).samples[0].columns["question"] == "Red, or blue?"
