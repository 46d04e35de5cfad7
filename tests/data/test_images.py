import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from layouts import image, write
from PIL import Image, PngImagePlugin

from sfodkit.api.convert import convert
from sfodkit.data import ImageRef, cache, list_images
from sfodkit.errors import SfodkitError, UnreadableImage
from sfodkit.inputs import InputRule

GREY_PIXELS = np.kron(np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4), np.ones((16, 16), np.uint8))
GREY_RGB_PIXELS = np.dstack([GREY_PIXELS] * 3)
COLOUR_PIXELS = np.dstack([GREY_PIXELS, 255 - GREY_PIXELS, GREY_PIXELS // 2])


def read_image(path):
    return ImageRef(Path(path)).read().astype(int)


@pytest.mark.parametrize(
    ("mode", "name", "codec"),
    [
        ("L", "a.png", "png"),
        ("LA", "a.png", "png"),
        ("P", "a.png", "png"),
        ("RGBA", "a.png", "png"),
        ("CMYK", "a.JPG", "jpeg"),
        ("RGB", "jpeg inside.png", "jpeg"),
        ("RGB", "é.webp", "webp"),
        ("RGB", "a.tif", "tiff"),
        ("RGB", "a.bmp", "bmp"),
    ],
)
def test_every_mode_decodes_to_rgb(mode, name, codec):
    pixels = GREY_RGB_PIXELS if mode.startswith("L") else COLOUR_PIXELS
    Image.fromarray(pixels).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, codec, quality=98)
    assert np.abs(read_image(name) - pixels).mean() < 3
    assert list_images(".") == [ImageRef(Path(name))]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("pixels", [GREY_PIXELS, COLOUR_PIXELS], ids=["grey", "colour"])
def test_16_bit_image_matches_ultralytics_or_needs_conversion(name, pixels):
    from ultralytics.utils.patches import imread

    cv2.imwrite(name, pixels.astype(np.uint16) * 100 + 9000)
    assert np.array_equal(read_image(name), imread(name)[..., ::-1])
    thermal = pixels.astype(np.uint16) * 16 + 7000
    thermal[5, 5] = 65535
    write("set/labels/a.txt", "kept")
    cv2.imwrite(f"set/{name}", thermal)
    with pytest.raises(UnreadableImage, match="sfodkit convert"):
        read_image(f"set/{name}")
    assert convert(Path("set"), "new") == (1, Path("new"))
    stretched = np.atleast_3d(pixels)[..., ::-1] * (255 / pixels.max())
    assert np.abs(read_image(f"new/{name}") - stretched)[6:].max() <= 1
    assert Path("new/labels/a.txt").read_text() == "kept"


def test_float_and_planar_tiffs_are_rejected():
    with pytest.raises(UnreadableImage, match=r"float32 .*sfodkit convert"):
        read_image(write("float.tif", GREY_PIXELS.astype(np.float32)))
    cv2.imwrite("planar.tif", COLOUR_PIXELS.astype(np.uint16) * 257)
    entry = struct.pack("<HHI", 284, 3, 1)
    Path("planar.tif").write_bytes(Path("planar.tif").read_bytes().replace(entry + b"\1", entry + b"\2"))
    with pytest.raises(UnreadableImage, match="separate colour planes"):
        read_image("planar.tif")


@pytest.mark.parametrize("name", ["a.avif", "a.jp2", "a.mpo"])
def test_ultralytics_image_formats_are_read(name):
    first, second = Image.fromarray(COLOUR_PIXELS), Image.fromarray(GREY_RGB_PIXELS)
    first.save(name, quality=98, **({"save_all": True, "append_images": [second]} if "mpo" in name else {}))
    (image_ref,) = list_images(".")
    assert image_ref.size() == GREY_PIXELS.shape
    assert np.abs(read_image(name) - COLOUR_PIXELS).mean() < 3


def test_heic_is_read():
    pillow_heif.from_pillow(Image.fromarray(COLOUR_PIXELS)).save("a.heic", quality=98)
    (image_ref,) = list_images(".")
    assert image_ref.size() == GREY_PIXELS.shape
    assert np.abs(image_ref.read().astype(int) - COLOUR_PIXELS).mean() < 3


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_xmp_orientation_is_ignored_as_in_opencv(name):
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp.decode())
    Image.fromarray(GREY_RGB_PIXELS).save(name, xmp=xmp, pnginfo=text)
    assert ImageRef(Path(name)).size() == read_image(name).shape[:2] == cv2.imread(name).shape[:2] == GREY_PIXELS.shape


def test_png_exif_after_pixel_data_is_applied():
    tags, data = Image.Exif(), write("a.png", np.rot90(GREY_RGB_PIXELS)).read_bytes()
    tags[274] = 6
    chunk = b"eXIf" + tags.tobytes()[6:]
    framed_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("a.png").write_bytes(data[:-12] + framed_chunk + data[-12:])
    assert ImageRef(Path("a.png")).size() == GREY_PIXELS.shape
    assert np.array_equal(read_image("a.png"), cv2.imread("a.png"))


def test_listing_skips_run_directories_and_reports_other_files(notices):
    for name in ("1.jpg", "runs/detect/predict/1.jpg", "mine/images/1.jpg", "exp/labels.jpg", "runs/monday/1.jpg"):
        image(f"set/{name}")
    for name in ("mine/.sfodkit-run", "exp/args.yaml", "exp/weights/best.pt", "2.CR2", "1.txt"):
        write(f"set/{name}", "")
    assert [str(image_ref) for image_ref in list_images("set")] == ["set/1.jpg", "set/runs/monday/1.jpg"]
    assert "Left out 1 file(s) of another type in set: 2.CR2" in notices
    assert len(list_images("set/mine")) == 1


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_rotation_is_applied(name):
    tags = Image.Exif()
    tags[274] = 6
    Image.fromarray(np.rot90(GREY_RGB_PIXELS)).save(name, exif=tags, quality=98)
    assert ImageRef(Path(name)).size() == GREY_PIXELS.shape
    assert np.abs(read_image(name) - GREY_RGB_PIXELS).mean() < 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_file_is_unreadable(name, kept_fraction):
    data = image(name).read_bytes()
    Path(name).write_bytes(data[: int(kept_fraction * len(data))])
    with pytest.raises(UnreadableImage, match=name):
        read_image(name)


def test_oversized_image_is_rejected_from_header():
    data = bytearray(image("a.png").read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("a.png").write_bytes(data)
    with pytest.raises(UnreadableImage, match="past the limit"):
        read_image("a.png")


def test_listing_handles_subdirectories_lists_and_link_cycles():
    paths = [image("set/a/1.jpg"), image("set/b c/d/2.PNG")]
    image("set/.thumbnails/3.jpg")
    Path("set/a/up").symlink_to("..")
    assert [image_ref.path for image_ref in list_images("set")] == paths
    write("set/list.txt", f'\ufeffa\\1.jpg\r\n\r\n"{paths[1].resolve()}"\r\n')
    assert [image_ref.path.resolve() for image_ref in list_images("set/list.txt")] == [path.resolve() for path in paths]
    with pytest.raises(SfodkitError, match="line 1: file not found"):
        list_images(write("other.txt", "gone.jpg"))


def test_image_cache_evicts_least_recently_used(monkeypatch, opened_files):
    monkeypatch.setattr(cache, "CACHE_BYTES", 3 * 24 * 48 * 3)
    images, image_cache = [ImageRef(image(f"{index}.png")) for index in range(5)], cache.ImageCache(InputRule((32, 32)))
    assert {decoded.pixels.shape for decoded in image_cache.iter_readable(images)} == {(24, 48, 3)}
    opened_files.clear()
    image_cache.load(images[4]), image_cache.load(images[0])
    assert opened_files == ["0.png"]
