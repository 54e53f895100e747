"""Finding pictures and their classes, and decoding them as a viewer shows them."""

import io
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from acctrain import UsageError
from acctrain.errors import collecting_warnings
from acctrain.files import Field, write_table
from acctrain.files.class_folders import class_names, has_held_out_folder
from acctrain.files.media import Unreadable
from acctrain.files.pictures import Album, holds_pictures, open_picture, open_pictures, stamp_of
from acctrain.files.pixels.decoding import ImageDecoding, decode_rows, usual_side

COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [128, 128, 128]]], np.uint8)
UPRIGHT = Image.fromarray(COLOURS.repeat(16, 0).repeat(16, 1))
GREY = np.asarray(UPRIGHT.convert("L"))


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(names[name] if isinstance(names, dict) else name.encode())
    return str(folder)


def zipped(path, names):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, name)
    return str(path)


def has_held_out(source):
    return has_held_out_folder(Album(Path(source)).pictures)


def labels(source, split="train"):
    return dict(row.values for row in open_pictures(source, split=split).rows())


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(folder, *files):
    table = open_pictures(write(folder, {f"{n:03}.png": file for n, file in enumerate(files)}), split="test")
    return [
        found
        for chunk in decode_rows(table, table.rows(), Field.of(table, 0), ImageDecoding(32, 16))
        for _, found in chunk
    ]


LAYOUTS = {
    "flat": ({"cat/1.jpg": "cat", "dog/1.JPG": "dog"}, {}),
    "wrapped": ({"a/b/cat/1.jpg": "cat", "a/b/dog/1.jpg": "dog", "a/b/cover.png": None, "logo.png": None}, {}),
    "nested": ({"x/Greek/c1/1.png": "Greek/c1", "x/Greek/c2/1.png": "Greek/c2", "x/Latin/c1/1.png": "Latin/c1"}, {}),
    "a last folder for all": ({"cat/images/1.jpg": "cat", "dog/images/1.jpg": "dog"}, {}),
    "unlabelled": ({"train/cat/1.jpg": "cat", "train/dog/1.jpg": "dog", "unlabeled/1.jpg": None}, {}),
    "vehicles": ({"bus/1.jpg": "bus", "train/1.jpg": "train", "test tube/1.jpg": "test tube"}, {}),
    "splits": ({"d/train/a/1.jpg": "a", "d/train/b/1.jpg": "b"}, {"d/val/a/1.jpg": "a", "d/val/b/1.jpg": "b"}),
    "named splits": (
        {"seg_train/seg_train/a/1.jpg": "a", "seg_train/seg_train/b/1.jpg": "b"},
        {"Testing Set/a/1.jpg": "a", "Testing Set/b/1.jpg": "b"},
    ),
    "papers": ({"license/1.jpg": "license", "readme/1.jpg": "readme", "visa/1.jpg": "visa"}, {}),
    "unlabelled by day": ({"a/1.jpg": "a", "b/1.jpg": "b", "Unlabeled/monday/1.jpg": None}, {}),
    "joined words": (
        {"XrayTrain/a/1.jpg": "a", "XrayTrain/b/1.jpg": "b"},
        {"XrayTest/b/1.jpg": "b", "XrayTest/c/1.jpg": "c"},
    ),
    "splits below": ({"a/train/1.jpg": "a", "b/train/1.jpg": "b"}, {"a/test/1.jpg": "a", "b/test/1.jpg": "b"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("store", [write, zipped])
def test_folders_name_the_classes_and_the_split(tmp_path, layout, store):
    train, held_out = LAYOUTS[layout]
    clutter = ["__MACOSX/cat/._1.jpg", ".DS_Store", "cat/Thumbs.db", "cat/.ipynb_checkpoints/1.jpg", "README.md"]
    source = store(tmp_path / ("data" if store is write else "data.zip"), [*train, *held_out, *clutter])
    with collecting_warnings("acctrain") as warnings:
        assert labels(source) == train
    assert not warnings
    assert has_held_out(source) == bool(held_out)
    assert not held_out or labels(source, "eval") == held_out
    assert labels(source, "test") == train | held_out


def test_validation_comes_before_test_and_a_test_folder_without_classes_is_no_split(tmp_path):
    names = [f"{split}/{label}/1.png" for split in ("train", "test", "valid") for label in "ab"]
    assert [*labels(write(tmp_path / "three", names), "eval")] == names[4:]
    assert [
        row.values[0] for row in open_pictures(str(tmp_path / "three"), split="test", labelled=True).rows()
    ] == names[2:4]
    contest = write(tmp_path / "contest", [*names[:2], "test/1.png"])
    assert [*labels(contest)] == names[:2]
    assert not has_held_out(contest)
    tiny = ["train/a/images/1.png", "train/b/images/1.png", "val/images/1.png", "test/unknown/1.png"]
    assert not has_held_out(write(tmp_path / "tiny", tiny))
    assert has_held_out(write(tmp_path / "tiny", ["test/a/1.png"]))


@pytest.mark.parametrize(
    ("folders", "split"),
    [
        ("data/train/a data/train/b data/test/a docs", "train"),
        ("a/train/img a/test/img b/train/img", "train"),
        ("a/train a/val b/train c", "train"),
        ("val/a val/b test/a", "eval"),
    ],
)
def test_splits_are_never_taken_for_classes(tmp_path, folders, split):
    source = write(tmp_path, [f"{folder}/1.png" for folder in folders.split()])
    with pytest.raises(UsageError, match="would be two classes, but look like splits"):
        labels(source, split)
    assert len(labels(source, "test")) == len(folders.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a/1.png train/b/1.png holdout/a/1.png", "'train/a' is the name of a class"),
        ("train/a/1.png train/b/1.png train_masks/a/1.png test/a/1.png", "'train', 'train_masks' are read as one"),
        ("part1/1.png part2/1.png about.pdf labels.csv", "labels.csv and 1 more. The folders are the labels"),
    ],
)
def test_a_layout_that_may_be_misread_is_named(tmp_path, names, message):
    with collecting_warnings("acctrain") as warnings:
        labels(write(tmp_path, names.split()))
    (warning,) = warnings
    assert message in warning


@settings(max_examples=60)
@given(
    st.sets(st.tuples(*map(st.sampled_from, ("abc", "123"))), min_size=2), st.lists(st.sampled_from("xy")), st.data()
)
def test_some_of_the_classes_keep_their_names_under_any_wrapping(folders, wrapping, data):
    trained = class_names(folders)
    assert len({*trained.values()} - {None}) == len(folders)
    some = data.draw(st.sets(st.sampled_from(sorted(folders)), min_size=1))
    found = class_names([(*wrapping, *path) for path in some], trained.values())
    assert found == {(*wrapping, *path): trained[path] for path in some}


def test_what_is_passed_over_or_doubtful_is_named(tmp_path):
    with collecting_warnings("acctrain") as warnings:
        found = labels(write(tmp_path, ["cat/1.jpg", "cat/old/2.jpg", "dog/1.jpg", "dog/notes.txt", "dog/walk.mp4"]))
    assert [*found.values()] == ["cat", "cat/old", "dog"]
    assert "within the class 'cat'" in warnings[0]
    assert "dog/notes.txt and 1 more" in warnings[1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.jpg", "2.jpg", "metadata.csv"], "such as its metadata.csv"),
        (["train/cat.1.jpg", "test/1.jpg"], "no classes"),
        (["only/1.jpg"], "no classes"),
        (["a/1.txt", "b/1.txt"], "holds no picture"),
    ],
)
def test_folders_without_classes_are_refused(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        open_pictures(write(tmp_path, names))


def test_a_zip_is_read_in_place_whatever_its_names(tmp_path):
    names = ["../up/1.png", "/root/1.png", "win\\1.png", "caf\u00e9/1.png"]
    table = open_pictures(zipped(tmp_path / "data.zip", names))
    found = {row.values[1]: open_picture(table, row, Field.of(table, 0)).read().decode() for row in table.rows()}
    assert found == dict(zip(["up", "root", "win", "caf\u00e9"], names, strict=True))
    assert os.listdir(tmp_path) == ["data.zip"]

    old = tmp_path / "old.zip"
    zipped(old, ["cafX/1.png", "tea/1.png"])
    old.write_bytes(old.read_bytes().replace(b"cafX", b"caf\x82"))
    with pytest.raises(UsageError, match="encoding cp850"):
        open_pictures(str(old))
    assert next(open_pictures(str(old), encoding="cp850").rows()).values[1] == "caf\u00e9"
    old.write_bytes(old.read_bytes()[:50])
    with pytest.raises(UsageError, match="not a readable zip"):
        open_pictures(str(old))


def test_links_are_followed_but_not_in_a_circle_and_any_name_is_read(tmp_path):
    write(tmp_path, {"data/cat/1.jpg": b"", os.fsdecode(b"elsewhere/\xe9.jpg"): b"odd"})
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/again").symlink_to(tmp_path / "data")
    table = open_pictures(str(tmp_path / "data"))
    assert [row.values for row in table.rows()] == [["cat/1.jpg", "cat"], ["dog/\\xe9.jpg", "dog"]]
    assert open_picture(table, table.sample[1], Field.of(table, 0)).read() == b"odd"


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.jsonl", "t.parquet"])
def test_paths_start_from_their_table_and_a_changed_picture_changes_the_stamp(tmp_path, name):
    rows = ["pics/1.png", "pics\\1.png", f"{tmp_path}/pics/1.png", " .\\pics\\1.png ", "pics", "https://a/1.png", ""]
    write(tmp_path, {"pics/1.png": b"one"})
    write_table(tmp_path / name, ["image", "label"], [[row, "a"] for row in rows])
    if name == "t.xlsx":  # with a second sheet, messages name the one that is read
        (book := openpyxl.load_workbook(tmp_path / name)).create_sheet("Notes").append(["a note"])
        book.save(tmp_path / name)
    table = open_pictures(str(tmp_path / name))
    field = Field.of(table, 0)
    assert [open_picture(table, row, field).read() for row in table.sample[:4]] == [b"one"] * 4
    for row, reason in zip(table.sample[4:], ["missing", "URL", "without"], strict=True):
        with pytest.raises(Unreadable, match=reason):
            open_picture(table, row, field)
    before = stamp_of(table, field)
    assert stamp_of(table, field) == before
    (tmp_path / "pics/1.png").write_bytes(b"other")
    assert stamp_of(table, field) != before


def test_telling_pictures_from_texts_needs_no_pillow(tmp_path):
    pictures, texts = ["a/1.png", "b/1.png", "a/x.txt"], ["a/1.txt", "b/1.txt", "cover.png"]
    sources = [write(tmp_path / "p", pictures), zipped(tmp_path / "p.zip", pictures), str(tmp_path / "p/a/1.png")]
    assert all(map(holds_pictures, sources))
    assert not any(map(holds_pictures, [write(tmp_path / "t", texts), tmp_path / "no", tmp_path / "t/a/1.txt", ""]))
    code = f"import sys; sys.modules['PIL'] = None; from acctrain.files.pictures import *; assert holds_pictures({sources[1]!r})"  # noqa: E501
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_every_orientation_and_mode_is_decoded_as_it_is_shown(tmp_path):
    def turned(orientation, kind):
        undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]  # Image.Transpose
        (exif := Image.Exif())[0x0112] = orientation
        return saved(UPRIGHT.transpose(undo), kind, exif=exif, quality=100, subsampling=0)

    def tiff(image):
        return saved(image, "TIFF")

    coloured = [turned(orientation, kind) for orientation in range(2, 9) for kind in ("JPEG", "PNG")]
    coloured += [saved(UPRIGHT.quantize(4), kind) for kind in ("PNG", "GIF", "BMP")]
    coloured += [saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100), tiff(UPRIGHT.convert("CMYK"))]
    coloured += [saved(UPRIGHT.convert("RGBA")), saved(UPRIGHT, "WEBP", lossless=True)]
    deep = GREY.astype(np.uint16) * 257
    grey = [saved(UPRIGHT.convert(mode)) for mode in ("L", "LA")]
    grey += [saved(Image.fromarray(deep), kind) for kind in ("PNG", "TIFF", "PPM")]
    grey += [tiff(Image.fromarray(values)) for values in (deep.astype(">u2"), np.float32(GREY / 255), np.float32(GREY))]
    wanted = [np.asarray(UPRIGHT)] * len(coloured) + [GREY[..., None]] * len(grey) + [255 * (GREY > 100)[..., None]]
    found = decoded(tmp_path, *coloured, *grey, saved(Image.fromarray(GREY > 100)))
    for picture, pixels in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ImageDecoding(32).as_array(picture.pixels), pixels, atol=2)
    assert not any(picture.converted for picture in found[: len(coloured) + 2])


def test_odd_exif_tags_do_not_lose_a_picture(tmp_path):
    def exif(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    turned, lying = (0x0112, 3, 1, b"\6"), UPRIGHT.transpose(2)
    as_text = [(0x011A, 2, 3, b"72"), (0x0128, 2, 2, b"2")]  # the resolution and its unit
    files = [saved(lying, "JPEG", exif=exif(turned, tag), quality=100, subsampling=0) for tag in as_text]
    files += [saved(UPRIGHT, kind, exif=b"Exif\0\0nonsense", lossless=True) for kind in ("PNG", "WEBP")]
    for picture in decoded(tmp_path, *files):
        np.testing.assert_allclose(ImageDecoding(32).as_array(picture.pixels), np.asarray(UPRIGHT), atol=2)


def test_a_deep_scan_in_which_zero_is_white_is_no_negative(tmp_path):
    scan = saved(Image.fromarray(65535 - GREY.astype(np.uint16) * 257), "TIFF", tiffinfo={262: 0})
    assert decoded(tmp_path, scan)[0].pixels == GREY.tobytes()


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_that_is_only_in_the_alpha_channel_stays_visible(tmp_path, ink, paper):
    strokes = GREY > 100
    drawing = Image.new("RGB", (32, 32), (ink,) * 3)
    drawing.putalpha(Image.fromarray(strokes))
    indexed = Image.fromarray(strokes.astype(np.uint8))
    indexed.putpalette([ink] * 6)
    for picture in decoded(tmp_path, saved(drawing), saved(drawing.convert("LA")), saved(indexed, transparency=0)):
        assert picture.converted
        assert (ImageDecoding(32).as_array(picture.pixels) == np.where(strokes, ink, paper)[..., None]).all()


def test_a_broken_picture_is_reported_and_a_huge_one_is_refused_from_its_header(tmp_path):
    good = saved(UPRIGHT)
    *broken, last = decoded(tmp_path / "some", b"", b"<html>", good[:60], saved(UPRIGHT, "JPEG")[:-30], good)
    assert all(isinstance(found, Unreadable) for found in broken)
    assert last.pixels == UPRIGHT.tobytes()
    for side in (9000, 10_000, 100_000):  # under Pillow's own limit, where it warns, and where it raises
        header = b"IHDR" + struct.pack(">II", side, side) + good[24:29]
        with pytest.raises(UsageError, match=r"000\.png: a picture may have 80 million pixels"):
            decoded(tmp_path / str(side), good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:])


def test_the_usual_size_is_not_that_of_the_first_class(tmp_path):
    small, large = saved(Image.new("1", (8, 8))), saved(Image.new("1", (30, 300)))
    files = {f"a/{n}.png": small for n in range(150)} | {f"b/{n}.png": large for n in range(250)}
    table = open_pictures(write(tmp_path, files))
    assert usual_side(table, Field.of(table, 0), heic=True) == 300
