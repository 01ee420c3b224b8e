"""The same boxes, in each form that labelling tools export."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from edge_cil import EdgeCilError
from edge_cil.data.boxes import boxes_beside, read_boxes
from edge_cil_runtime.images import UPRIGHT
from edge_cil_runtime.teach.boxed import BoxedPhoto

NAMES = ["no", "café"]  # YAML would read the first as false
PIXELS = [[20, 10, 60, 50], [100, 0, 200, 100]]  # in a photo of 200x100
YOLO = "0 0.2 0.3 0.2 0.4\n1 0.75 0.5 0.5 1\n"
POLYGONS = "0 0.1 0.1 0.3 0.1 0.2 0.5\n\n1 0.5 0 1 0 1 1 0.5 1"
PHOTO = object()


def coco(file_name="a.jpg", scale=1, **annotation):
    boxes = [[scale * side for side in (left, top, right - left, bottom - top)] for left, top, right, bottom in PIXELS]
    content = {
        "images": [{"id": 7, "file_name": file_name, "width": 200 * scale, "height": 100 * scale}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(["unused", *NAMES])],
        "annotations": [{"image_id": 7, "category_id": n, "bbox": box, **annotation} for n, box in enumerate(boxes, 1)],
    }
    return json.dumps(content, ensure_ascii=False)


def voc(width=200, height=100):
    box = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    objects = "".join(box.format(name, *sides) for name, sides in zip(NAMES, PIXELS, strict=True))
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>old name.jpg</filename>{size}{objects}</annotation>"


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is PHOTO:
            Image.new("RGB", (200, 100)).save(path, "JPEG")
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


YAML = "train: ../train/images\nval: ../valid/images\nnames: [no, café]"
LAYOUTS = {
    "Roboflow's COCO": {"train/a.jpg": PHOTO, "train/_annotations.coco.json": coco(), "test/x.json": coco("b.jpg")},
    "COCO's own": {"train2017/a.jpg": PHOTO, "val2017/a.jpg": PHOTO, "annotations/instances_train2017.json": coco()},
    "another machine's COCO": {"images/A.JPG": PHOTO, "result.json": "\ufeff" + coco(r"C:\up\a.jpg", scale=3)},
    "VOC's own": {
        **{"JPEGImages/a.jpg": PHOTO, "Annotations/a.xml": voc(), "Annotations/b.xml": voc()},
        "ImageSets/Main/train.txt": "a\r\n",
    },
    "labelImg's VOC": {"a.jpg": PHOTO, "a.XML": voc(0, 0).encode("utf-16")},
    "Roboflow's YOLO": {
        **{"data.yaml": YAML, "train/images/a.jpg": PHOTO, "train/labels/a.txt": YOLO},
        **{"valid/images/b.jpg": PHOTO, "valid/labels/b.txt": YOLO},
    },
    "Ultralytics' polygons": {
        **{"set.yml": "path: /elsewhere\ntrain: images/train\nnames:\n  0: no\n  1: café", "images/val/b.jpg": PHOTO},
        **{"images/train/a.jpg": PHOTO, "labels/train/a.txt": POLYGONS},
    },
    "labelImg's YOLO": {"a.jpg": PHOTO, "a.txt": "\ufeff" + YOLO, "classes.txt": "\ufeffno\r\ncafé\r\n"},
    "CVAT's YOLO": {"obj_train_data/a.jpg": PHOTO, "obj_train_data/a.txt": YOLO, "obj.names": "no\ncafé"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(tmp_path, layout):
    [photo] = read_boxes(write(tmp_path, LAYOUTS[layout]))
    _, labels, boxes = photo.decode()
    assert labels == NAMES and Path(photo.image).stem.lower() == "a" and "val" not in Path(photo.image).parent.name
    np.testing.assert_allclose(boxes * [200, 100, 200, 100], PIXELS, atol=0.01)


def test_a_file_a_split_or_a_single_photo_can_be_given(tmp_path):
    write(tmp_path, LAYOUTS["Roboflow's YOLO"])
    expected = read_boxes(tmp_path)
    assert read_boxes(tmp_path / "data.yaml") == read_boxes(tmp_path / "train") == expected
    assert boxes_beside([tmp_path / "train/images/a.jpg"]) == expected
    assert [photo.image.name for photo in read_boxes(tmp_path, "test")] == ["b.jpg"]


def test_class_folders_are_not_taken_for_boxes(tmp_path):
    files = {"train/cat/a.jpg": PHOTO, "train/cat/a.xml": voc(), "notes.json": "{}", "b.jpg": PHOTO, "b.txt": "a cat"}
    assert read_boxes(write(tmp_path, files)) == []


def test_crowds_and_stray_clicks_are_not_objects(tmp_path, caplog):
    [crowded] = read_boxes(write(tmp_path / "1", {"a.jpg": PHOTO, "a.json": coco(iscrowd=1)}))
    [clicked] = read_boxes(write(tmp_path / "2", {"a.jpg": PHOTO, "a.json": coco(bbox=[5, 5, 0, 0])}))
    assert (len(crowded.crowds), crowded.boxes, clicked.boxes) == (2, [], []) and "has no area" in caplog.text


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_ignore_exif_rotation_are_turned_with_the_photo(tmp_path, orientation):
    stored, exif = Image.new("RGB", (200, 100)), Image.Exif()
    stored.paste("white", PIXELS[0])
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    *_, [box] = BoxedPhoto(tmp_path / "a.png", [("it", PIXELS[0])], (200, 100)).decode()
    np.testing.assert_allclose(box * [100, 200, 100, 200], stored.transpose(UPRIGHT[orientation]).getbbox(), atol=0.01)


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.json": coco()[:-20]}, "a.json is not valid COCO"),
        ({"a.json": coco("b.jpg")}, "names the photo 'b.jpg', which is not in"),
        ({"a.json": coco(category_id=9)}, "annotation 1 refers to"),
        ({"a.json": coco(bbox=[1, 2])}, "a.json is not valid COCO"),
        ({"a.xml": voc().replace(">20<", ">left<")}, "a.xml is not valid Pascal VOC"),
        ({"a.txt": YOLO + "0 20 10 60 50"}, "a.txt, line 3 .* fractions"),
        ({"a.txt": YOLO, "classes.txt": "only"}, "line 2 .* no class number 1"),
        ({"a.txt": YOLO, "data.yaml": "names: [a"}, "data.yaml is not valid YAML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, message):
    with pytest.raises(EdgeCilError, match=message):
        read_boxes(write(tmp_path, {"a.jpg": PHOTO, **files}))
