"""Files that would lose rows or photos in silence."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.data import photo, shared
from tests.test_inputs import read_questions, saved
from volcano_ray import InputError
from volcano_ray.sample import Message


def case(name):
    return str(shared(f"../cases/files/{name}"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("inch_marks.tsv", "line 3: a quotation mark opens a cell there.* to line 5"),
        ("names_only.csv", "needs a header"),
        ("other_names.csv", "columns are sku, foto.* --image-column foto"),
    ],
)
def test_a_file_that_would_lose_rows_or_photos_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        read_questions(case(name), question="Why?")


def test_llama_factory_s_rows_get_their_photos():
    one, two = read_questions(case("llama_factory.json"), images="/coco").samples
    first, second = (f"/coco/COCO_val2014_000000000{id}.jpg" for id in (139, 802))
    assert one.messages == (Message("user", "What is in the photo?", (first,)),)
    assert [(m.text, m.images) for m in two.messages] == [
        ("Is there a cat?", (second,)),
        ("No.", ()),
        ("A dog?", ()),
    ]


def test_each_placeholder_takes_its_own_image(tmp_path):
    turns = [("user", "<image>One"), ("assistant", "Ok"), ("user", "<image>What is <image>?")]
    row = {"messages": [{"role": r, "content": c} for r, c in turns], "images": ["/a", "/b"]}
    (sample,) = read_questions(saved(tmp_path, "a.json", json.dumps(row))).samples
    assert [(m.text, m.images) for m in sample.messages[::2]] == [
        ("One", ("/a",)),
        ("What is <image>?", ("/b",)),
    ]


def test_the_flags_name_the_columns_and_nothing_is_lost(tmp_path):
    file = saved(tmp_path, "a.csv", "id,SKU,Main Foto,image,Frage\n1,A-1,a.jpg,old,Warum?\n")
    names = {"id_column": "sku", "image_column": "Main Foto", "question_column": "Frage"}
    (sample,) = read_questions(file, **names).samples
    assert (sample.id, sample.images) == ("A-1", (f"{tmp_path}/a.jpg",))
    assert sample.columns == {
        "image": "a.jpg",
        "question": "Warum?",
        "input_id": "1",
        "input_image": "old",
    }
    with pytest.raises(InputError, match=r"no `bild` for --image-column\. Its columns are id, sku"):
        read_questions(file, **names | {"image_column": "bild"})


@pytest.mark.parametrize(
    "cell",
    [
        "a.JPG",
        ["x", "https://h/a.png?s=1"],
        photo(0).data,
        {"bytes": photo(0).data},
        "data:image/x",
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_an_image_under_another_name_is_never_passed_over(tmp_path, cell):
    def read(row, **options):
        parquet.write_table(pa.Table.from_pylist([row | {"bild": cell}]), tmp_path / "a.parquet")
        return read_questions(str(tmp_path / "a.parquet"), **options).samples[0]

    with pytest.raises(InputError, match="--image-column bild"):
        read({"question": "Why?"})
    null = {"question": "Why?", "image": None}
    for row in (null, {"messages": [{"role": "user", "content": "Why?"}]}):
        assert "`bild` seems to hold one" in read(row).error
    assert read(null, image_column="image").error is None


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('image,question\na.jpg,"Look.\nRed, or blue?"\n', 1),
        ('image,question\na.jpg,"Why?\n"\nb.jpg,Is it 12" long?\n', 2),
        ('image,question\na.jpg,"Wide?\nb.jpg,Over 12"\n', None),
        ('image;question;n\r\na.jpg;"Wide?;1\r\n\r\nb.jpg;Over 12";2\r\n', None),
    ],
)
def test_a_cell_of_several_lines_is_told_from_a_stray_mark(tmp_path, text, rows):
    file = saved(tmp_path, "a.csv", text)
    if rows:
        assert len(read_questions(file).samples) == rows
    else:
        with pytest.raises(InputError, match="line 2: a quotation mark"):
            read_questions(file)
