"""A zipped dataset opens as its directory does, and no archive is decoded as video."""

import shutil
import stat
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import layouts
import pytest
from layouts import BOX, coco_json, image, write

from sfodkit import SfodkitError, open_dataset
from sfodkit.data import list_images
from sfodkit.data.io import archives


def write_zip(members, name="export.zip", **options):
    with ZipFile(name, "w", **options) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return Path(name)


def describe_samples(data):
    return [(sample.image.path.name, sample.objects) for sample in open_dataset(data).samples]


@pytest.mark.parametrize("root", ["set", "."], ids=["flat", "wrapped"])
@pytest.mark.parametrize("write_layout", [layouts.yolo, layouts.kitti, layouts.cityscapes])
def test_zip_opens_as_its_directory(write_layout, root):
    write_layout(Path("set"))
    path = Path(shutil.make_archive("export", "zip", root, "set" if root == "." else "."))
    assert describe_samples(path) == describe_samples("set")
    assert open_dataset(path).path == path
    assert [item.path.name for item in list_images(path)] == [item.path.name for item in list_images("set")]


def test_member_names_from_macos_and_powershell():
    labels = write("labels.json", coco_json("é.jpg")).read_bytes()
    path = write_zip({"images\\XX.jpg": image("a.jpg").read_bytes(), "labels.json": labels, "__MACOSX/._a.jpg": "x"})
    path.write_bytes(path.read_bytes().replace(b"XX.jpg", "é.jpg".encode()))
    ((name, (item,)),) = describe_samples(path)
    assert (name, item.box) == ("é.jpg", BOX)


def test_extraction_cache_follows_content_and_recovers_from_errors(monkeypatch):
    def read_member():
        return (archives.extract_archive(Path("export.zip")) / "a.txt").read_text()

    for expected in ("old", "new"):
        path = write_zip({"a.txt": expected})
        assert read_member() == expected
    write(archives.extract_archive(path) / "a.txt", "")
    assert read_member() == "new"
    monkeypatch.setenv("SFODKIT_CACHE", str(write("not-a-directory", "")))
    assert read_member() == "new"


@pytest.mark.parametrize("name", ["../a.jpg", "x/../../a.jpg", "/a.jpg", "..\\a.jpg", "C:/a.jpg"])
def test_member_outside_output_directory_is_rejected(name):
    with pytest.raises(SfodkitError, match="outside the output directory"):
        list_images(write_zip({name: "x"}))
    assert not list(Path().rglob("a.jpg"))


def test_symlinks_and_corrupt_archives_are_rejected():
    link = ZipInfo("a.jpg")
    link.external_attr = stat.S_IFLNK << 16
    with pytest.raises(SfodkitError, match="symbolic link"):
        list_images(write_zip({link: "b.jpg"}))
    content = write_zip({"a.jpg": "pixels"}).read_bytes()
    for damaged in (content[:-30], content.replace(b"pixels", b"pixelz")):
        Path("export.zip").write_bytes(damaged)
        with pytest.raises(SfodkitError, match="is damaged"):
            list_images("export.zip")
    assert not list(Path().rglob("*.jpg"))


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_EXTRACTED_BYTES", "RATIO_EXEMPT_BYTES"])
def test_limits_are_checked_before_extraction(limit, monkeypatch):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(SfodkitError, match="past the limit"):
        list_images(write_zip({"a.jpg": bytes(1 << 20), "b.jpg": ""}, compression=ZIP_DEFLATED))
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("w.pt", "is not an image, a video"), ("a.npz", "is not an image, a video"), ("a.tar", "is an archive")],
)
def test_zip_based_file_is_archive_only_with_archive_suffix(name, message):
    with pytest.raises(SfodkitError, match=message):
        list_images(write_zip({"data.pkl": "x"}, name))


def test_files_that_contain_jpegs_are_not_videos():
    jpegs = [image(f"set/{name}.jpg").read_bytes() for name in "abcd"]
    with pytest.raises(SfodkitError, match="is an archive"):
        list_images(shutil.make_archive("export", "tar", "set"))
    with pytest.raises(SfodkitError, match="is an archive"):
        list_images(write_zip(dict(zip("abcd", jpegs)), "renamed.mp4"))[0].read()
    Path("train.tfrecord").write_bytes(b"".join(b"header" + jpeg for jpeg in jpegs))
    with pytest.raises(SfodkitError, match="is not an image, a video"):
        list_images("train.tfrecord")
    Path("camera.mjpeg").write_bytes(b"".join(jpegs))
    assert len(list_images("camera.mjpeg")) == 4
