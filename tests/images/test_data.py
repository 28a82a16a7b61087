"""Every layout in which people keep pictures gives the same problems, and a bad picture names its row."""

import base64
import csv
import json
import shutil
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from fastgrpo import UserError
from fastgrpo.config import load_config
from fastgrpo.core.pictures import Picture
from fastgrpo.problems import open_mix
from tests.images.test_pictures import saved
from tests.vlms import noise

COUNT = 4
MARKS = [str(Picture.of(noise(row))) for row in range(COUNT)]
EXPECTED = [f"{mark}What?" for mark in MARKS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/img").mkdir(parents=True)
    for row in range(COUNT):
        noise(row).save(tmp_path / f"data/img/{row}.png")
    return tmp_path / "data"


def rows(cell, column="image"):
    return [{"question": "What?", column: cell(row), "answer": str(row)} for row in range(COUNT)]


def chats(parts, **columns):
    messages = [[{"role": "user", "content": [*parts(row), {"type": "text", "text": "What?"}]}] for row in range(COUNT)]
    beside = [{name: cell(row) for name, cell in columns.items()} for row in range(COUNT)]
    return [{"messages": each, "answer": "1"} | own for each, own in zip(messages, beside, strict=True)]


def path(row):
    return f"img/{row}.png"


def encoded(row):
    return base64.b64encode(saved(noise(row))).decode()


def jsonl(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def task_of(data, **keys):
    with open_mix(load_config("cpu", {"data": data if hasattr(data, "__len__") else str(data), **keys})) as mix:
        [task] = mix.tasks.values()
        return task


def questions(data, **keys):
    table = task_of(data, **keys).rows
    for row, question in table.questions.items():
        assert all(str(picture) in question for picture in table.problem(row).pictures)
    return list(table.questions.values())


@pytest.mark.parametrize(
    "records",
    [
        rows(path),
        rows(path, "Image Path"),
        rows(lambda row: [path(row)], "images"),
        rows(lambda row: f" .\\img\\{row}.png "),
        rows(lambda row: {"bytes": None, "path": path(row)}),
        rows(encoded),
        rows(lambda row: f"data:image/png;base64,{encoded(row)}"),
        [each | {"images": [each["image"]], "image": path(0)} for each in rows(path)],
        [each | {"question": "<image>What?"} for each in rows(path)],
        chats(lambda row: [{"type": "image", "image": path(row)}]),
        chats(lambda row: [{"type": "image", "path": path(row), "text": None}]),
        chats(lambda row: [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(row)}"}}]),
        chats(lambda row: [{"type": "image", "source": {"type": "base64", "data": encoded(row)}}]),
        chats(lambda row: [{"type": "image"}], images=lambda row: [path(row)]),
        chats(lambda row: [], image=path),
        [{"messages": [{"role": "user", "content": "What?", "images": [path(n)]}], "answer": 1} for n in range(COUNT)],
        [
            {
                "image": path(n),
                "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "1"}],
            }
            for n in range(COUNT)
        ],
    ],
)
def test_json_lines(folder, records):
    assert questions(jsonl(folder / "rows.jsonl", records)) == EXPECTED


@pytest.mark.parametrize("cell", [path, lambda row: [path(row)]])
def test_csv(folder, cell):
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["question", "image", "answer"])
        writer.writeheader()
        writer.writerows(rows(cell))
    assert questions(folder / "rows.csv") == EXPECTED


@pytest.mark.parametrize("cell", [lambda row: saved(noise(row)), lambda row: {"bytes": saved(noise(row)), "path": "a"}])
def test_parquet(folder, cell):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(cell)), folder / "rows.parquet")
    assert questions(folder / "rows.parquet") == EXPECTED


@pytest.mark.parametrize("is_list", [False, True])
def test_a_datasets_image_column(folder, is_list):
    data = datasets.Dataset.from_list(rows(lambda row: [noise(row)] if is_list else noise(row)))
    data = data.cast_column("image", datasets.List(datasets.Image()) if is_list else datasets.Image())
    data.save_to_disk(folder / "saved")
    assert questions(data) == questions(folder / "saved") == EXPECTED
    assert questions(data.select([2, 0])) == [EXPECTED[2], EXPECTED[0]]
    assert "Image" in repr(data[0]["image"])  # the user's own still decodes


def test_rows_from_python(folder):
    assert questions(rows(noise)) == questions(rows(lambda row: folder / path(row))) == EXPECTED


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_folder_with_metadata(tmp_path, is_zipped):
    for split, numbers in {"train": range(COUNT), "test": [7]}.items():
        (tmp_path / "set" / split).mkdir(parents=True)
        for place, number in enumerate(numbers):
            noise(number).save(tmp_path / f"set/{split}/{place}.png")
        jsonl(tmp_path / f"set/{split}/metadata.jsonl", rows(lambda row: f"{row}.png", "file_name")[: len(numbers)])
    data = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set") if is_zipped else tmp_path / "set"
    assert questions(data) == EXPECTED
    [tested] = task_of(data).held_out("eval", 9)
    assert tested.pictures == (Picture.of(noise(7)),)


def test_a_name_with_accents_as_macos_saves_it(folder):
    name = unicodedata.normalize("NFD", "café.png")
    noise(0).save(folder / name)
    assert questions(jsonl(folder / "rows.jsonl", rows(lambda _: name)))[0] == EXPECTED[0]


def test_none_one_or_several_to_a_row(folder):
    cells = [None, path(1), [path(2), path(0)], ""]
    expected = ["What?", EXPECTED[1], f"{MARKS[2]}{EXPECTED[0]}", "What?"]
    assert questions(jsonl(folder / "rows.jsonl", rows(cells.__getitem__))) == expected
    numbered = [{"question": "What?", "image_2": path(0), "image_1": path(2), "answer": 1}]
    assert questions(jsonl(folder / "rows.jsonl", numbered)) == [expected[2]]


def test_the_column_can_be_named_placed_or_ignored(folder):
    file = jsonl(folder / "rows.jsonl", rows(path, "scan"))
    assert questions(file, image_column="scan") == EXPECTED
    assert questions(file, image_column="scan", prompt_template="See {{ scan }}.") == [f"See {m}." for m in MARKS]
    with pytest.raises(UserError, match=r"task\.image_column.*no column 'scans'"):
        questions(file, image_column="scans")
    file = jsonl(folder / "rows.jsonl", rows(path))
    assert questions(file, prompt_column="question") == EXPECTED
    assert questions(file, prompt_column="question", image_column="") == ["What?"] * COUNT


def test_a_column_of_other_images_is_not_taken(folder):
    file = jsonl(folder / "rows.jsonl", rows(lambda row: f"python:3.{row}"))
    assert questions(file, prompt_column="question") == ["What?"] * COUNT


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("img/gone.png", "there is no file .*gone.png"),
        ("img/broken.png", "broken.png cannot be read"),
        ("img", "not a file"),
        ("a" * 5000, "cannot be a picture's path"),
        ("a\0.png", "null"),
        ("data:image/png;base64,abc", "base64"),
        (7, "a picture is a file's path"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_picture_names_its_row(folder, cell, cause):
    (folder / "img/broken.png").write_bytes(saved(noise(0))[:-40])
    file = jsonl(folder / "rows.jsonl", rows(lambda row: cell if row == 2 else path(row)))
    with pytest.raises(UserError, match=f"rows.jsonl, line 3, column 'image'.*image_column.*{cause}"):
        questions(file)
    assert questions(file, skip_bad_rows=True) == [*EXPECTED[:2], EXPECTED[3]]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (chats(lambda row: [{"type": "image", "image": "gone.png"}]), "there is no file"),
        (chats(lambda row: [{"type": "image"}]), "places for 1 pictures, and the row has 0"),
        ([each | {"question": "<image><image>?"} for each in rows(path)], "places for 2 pictures"),
        (chats(lambda row: [{"type": "video", "video": "a.mp4"}]), "only text and"),
    ],
)
def test_a_bad_prompt_names_its_row(folder, records, cause):
    with pytest.raises(UserError, match=f"line 1.*{cause}"):
        questions(jsonl(folder / "rows.jsonl", records))


def test_no_url_is_fetched(folder):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            asked.append(self.client_address)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png?key=secret"
        as_dataset = datasets.Dataset.from_list(rows(lambda _: url)).cast_column("image", datasets.Image())
        in_chats = chats(lambda _: [{"type": "image_url", "image_url": {"url": url}}])
        for data in (rows(lambda _: url), as_dataset, in_chats):
            with pytest.raises(UserError, match=r"row 1.*fetches none") as refusal:
                questions(data)
            assert "secret" not in str(refusal.value)
        server.shutdown()
    assert not asked


def test_the_split_goes_by_the_picture_and_not_its_name(tmp_path):
    records = []
    for row in range(60):  # each picture is there twice, in two formats
        name = f"{row}.{'png' if row < 30 else 'bmp'}"
        noise(row % 30).save(tmp_path / name)
        records.append({"question": "What?", "image": name, "answer": str(row % 30)})
    task = task_of(jsonl(tmp_path / "rows.jsonl", records))
    held = task.held_out("eval", 99) + task.held_out("validation", 99)
    trained = task.training_sample(99)
    assert (len(held), len(trained)) == (9, 42)
    assert {each.answer for each in held}.isdisjoint(each.answer for each in trained)
    assert all(map(task.holds_out, held))
    assert not any(map(task.holds_out, trained))


@pytest.mark.parametrize("records", [rows(path), chats(lambda row: [{"type": "image", "image": path(row)}])])
def test_the_digest_follows_the_pictures(folder, records):
    before = task_of(jsonl(folder / "rows.jsonl", records)).digest()
    moved = shutil.copytree(folder, folder.with_name("moved"))
    assert task_of(moved / "rows.jsonl").digest() == before
    for row in range(COUNT):
        noise(99).save(moved / path(row))
        assert task_of(moved / "rows.jsonl").digest() != before
        noise(row).save(moved / path(row))


@pytest.mark.parametrize("cell", [lambda row: np.array(noise(row)), lambda row: BytesIO(saved(noise(row)))])
def test_arrays_and_open_files(cell):
    assert questions(rows(cell)) == EXPECTED


@pytest.mark.parametrize("cell", [np.zeros((3, 8, 8)), [[1, 2], [3, 4]], object()])
def test_what_may_be_pixels_is_never_passed_over(cell):
    with pytest.raises(UserError, match=r"row 1.*a picture is"):
        questions(rows(lambda _: cell))


def test_many_questions_about_one_image_that_is_still_unread(tmp_path):
    noise(0, (1500, 1500)).save(tmp_path / "a.jpg")
    image = Image.open(tmp_path / "a.jpg")
    assert len(set(questions(rows(lambda _: image)))) == 1


def test_a_slot_without_a_picture_is_refused(folder):
    for records in (rows(lambda row: path(row) if row else None), rows(path, "scan")):
        file = jsonl(folder / "rows.jsonl", [each | {"question": "<image>What?"} for each in records])
        with pytest.raises(UserError, match=r"line 1.*has <image>.*task\.image_column"):
            questions(file)
    assert questions(file, prompt_column="question", image_column="") == ["<image>What?"] * COUNT


def test_pictures_under_another_name_get_a_warning(folder, caplog):
    questions(jsonl(folder / "rows.jsonl", rows(path, "scan")), prompt_column="question")
    assert "does not see the pictures in 'scan'" in caplog.text


def test_numbered_slots_in_a_question_and_its_options(folder):
    row = {"question": "Like <image 1>?", "options": ["<image 3>", "<image 2>"], "answer": "A"}
    file = jsonl(folder / "rows.jsonl", [row | {f"image_{number + 1}": path(number) for number in range(3)}])
    assert questions(file) == [f"Like {MARKS[0]}?\n\nA. {MARKS[2]}\nB. {MARKS[1]}"]


def test_a_template_prints_a_list_of_pictures(folder):
    file = jsonl(folder / "rows.jsonl", rows(lambda row: [path(row), path(0)], "images"))
    assert questions(file, prompt_template="See {{ images }}.")[1] == f"See {MARKS[1]}{MARKS[0]}."


@pytest.mark.parametrize("names", [["a.pdf"] * 4, ["s3://bucket/a.txt"] * 4, ["a.py", "b.py", "c.py", "icon.svg"]])
def test_names_of_other_files_are_not_taken(folder, names):
    (folder / "a.pdf").touch()
    file = jsonl(folder / "rows.jsonl", rows(names.__getitem__, "file_name"))
    assert questions(file, prompt_column="question") == ["What?"] * COUNT


def test_a_column_that_only_says_where_a_picture_came_from():
    beside = {"image_url": "https://example.com/a.png", "file_name": "gone.png"}
    assert questions([each | beside for each in rows(noise)]) == EXPECTED
    assert questions([each | {"image": "gone.png"} for each in rows(noise, "decoded_image")]) == EXPECTED


def test_pictures_in_messages_can_be_ignored_too(folder):
    file = jsonl(folder / "rows.jsonl", chats(lambda _: [{"type": "image", "image": "gone.png"}]))
    assert questions(file, image_column="") == ["What?"] * COUNT


def test_a_dataset_from_an_archive_or_with_a_transform(folder):
    archive = shutil.make_archive(folder.parent / "set", "zip", folder)
    data = datasets.Dataset.from_list(rows(lambda row: f"zip://{path(row)}::{archive}"))
    data = data.cast_column("image", datasets.Image())
    assert questions(data) == EXPECTED
    converted = data.with_transform(lambda batch: {**batch, "image": [each.convert("RGBA") for each in batch["image"]]})
    assert questions(converted) == EXPECTED
