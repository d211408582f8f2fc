from pathlib import Path

import pytest

from litegpu import InputError
from litegpu.vision.label_lists import read_labels

NAMES = ["cat", "café au lait", "Speech, loud", "4 by 4"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="labels.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labels(name)


def rows(form, start=0):
    return "".join(form.format(i, name) + "\n" for i, name in enumerate(NAMES, start))


@pytest.mark.parametrize(
    "content",
    [
        rows("{1}"),
        "\n".join(NAMES),
        "\r".join(NAMES),
        rows("{1} \r").encode("utf-8-sig"),
        rows("{1}\r").encode("utf-16"),
        rows("{1}\n") + "\n\n",
        "\n" + rows("{1}"),
        "background\n" + rows("{1}"),
        rows('"{1}"'),
        rows("{} {}").encode("utf-8-sig"),
        rows("{}  {}\r"),
        rows("{}\t{}"),
        rows("{}: {}"),
        rows("{};{}"),
        rows('{},"{}"'),
        rows('"{}","{}"'),
        rows("{}. {}", start=1),
        "0 background\n" + rows("{} {}", start=1),
        "".join(sorted(rows("{} {}").splitlines(keepends=True), reverse=True)),
        "id,name\n" + rows('{},"{}"'),
        "nummer naam\n" + rows("{} {}"),
        "My classes\n\nName;Index;Note\n" + rows("{1};{0},0;any"),
        "\tlabel\n" + rows("{}\t{}"),
        "index,mid,display_name\n" + rows('{},/m/09x0r,"{}"'),
    ],
)
def test_forms_of_one_list(content):
    assert read(content).for_classes(4) == NAMES


def test_json():
    assert read('["a", "b"]', "x.json").for_classes(2) == ["a", "b"]
    assert read('{"1": ["n02", "b"], "0": ["n01", "a"]}', "x.json").for_classes(2) == ["a", "b"]


def test_gaps_keep_later_classes_in_place():
    assert read("0 a\n1 b\n3 d\n").for_classes(4) == ["a", "b", "class 2", "d"]
    assert read("a\nb\n\nd\n").for_classes(4) == ["a", "b", "class 2", "d"]
    assert read("1 b\n2 c\n").for_classes(3) == ["class 0", "b", "c"]


@pytest.mark.parametrize("names", [["0", "1", "2"], ["1 star", "2 star", "3 star"], ["5 cents", "10 cents", "20 euro"]])
def test_names_that_start_with_numbers(names):
    assert read("\n".join(names)).for_classes(3) == names


def test_a_list_for_another_model_does_not_fit():
    assert [read(rows(form)).for_classes(count) for form in ("{1}", "{} {}") for count in (3, 5)] == [None] * 4


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (" \n", "no labels"),
        (rows("{1}").encode("cp1252"), "UTF-8"),
        ("0 a\n1 b\n1 c\n", "line 3: class 1 is listed twice"),
        ("0 a\n1 b\n2 c\nd\n4 e\n5 f\n", "line 4"),
    ],
)
def test_refusals(content, problem):
    with pytest.raises(InputError, match=problem):
        read(content)
