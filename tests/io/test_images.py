import struct
import zlib

import numpy as np
import pillow_heif
import png
import pytest
import tifffile
from PIL import Image

import fx
from fx.io.errors import DecodeError
from fx.io.image_decoding import decode_image
from fx.io.items import FileItems
from fx.io.resizing import crop_center, crop_square_rgbx


@pytest.fixture
def rgb_image(rng):
    return Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype="u1")).resize((64, 48))


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, suffix, rgb_image, working_directory):
    upright_pixels = np.asarray(rgb_image)
    stored_pixels = [
        upright_pixels,
        upright_pixels[:, ::-1],
        upright_pixels[::-1, ::-1],
        upright_pixels[::-1],
    ][(orientation - 1) % 4]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_pixels = stored_pixels.swapaxes(0, 1) if orientation > 4 else stored_pixels
    Image.fromarray(stored_pixels).save(f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(decode_image(f"a.{suffix}"), upright_pixels)


def test_real_exif_orientations_decode_to_same_image(data_directory):
    first_path, *other_paths = sorted(data_directory.glob("image_formats/exif_orientation/*.jpg"))
    assert len(other_paths) == 8
    assert all(
        compute_mean_error(decode_image(path, 200), decode_image(first_path, 200)) < 4
        for path in other_paths
    )


def test_pngsuite_matches_pypng(data_directory):
    png_paths = sorted(data_directory.glob("image_formats/pngsuite/*.png"))
    assert len(png_paths) > 150
    for png_path in png_paths:
        reader = png.Reader(bytes=png_path.read_bytes())
        reader.preamble()
        reader.sbit = None
        width, height, pixel_rows, png_metadata = reader.asRGBA()
        rgba_pixels = np.array(list(pixel_rows)).reshape(height, width, 4) / (
            2 ** png_metadata["bitdepth"] - 1
        )
        expected = 255 * (rgba_pixels[..., :3] * rgba_pixels[..., 3:] + 1 - rgba_pixels[..., 3:])
        assert np.abs(np.asarray(decode_image(png_path)) - expected).max() <= 2, png_path.name


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bit_images_are_scaled(suffix, rgb_image, working_directory):
    grayscale = rgb_image.convert("L")
    Image.fromarray(np.asarray(grayscale).astype("u2") * 257).save(f"a.{suffix}")
    np.testing.assert_array_equal(decode_image(f"a.{suffix}"), grayscale.convert("RGB"))


def test_transparent_pixels_become_white(working_directory):
    transparent_images = [
        Image.new("RGBA", (4, 4), (9, 99, 9, 0)),
        Image.new("LA", (4, 4), (7, 0)),
        Image.new("P", (4, 4)),
    ]
    for image in transparent_images:
        image.save("a.png", **({"transparency": 0} if image.mode == "P" else {}))
        assert np.asarray(decode_image("a.png")).min() == 255


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("JPEG", "L"), ("TIFF", "CMYK"), ("HEIF", "RGB")]
    + [(file_format, "RGB") for file_format in ("PNG", "WEBP", "BMP", "GIF", "AVIF")],
)
def test_format_is_detected_from_content(file_format, mode, rgb_image, working_directory):
    image = rgb_image.convert(mode)
    if file_format == "HEIF":
        pillow_heif.from_pillow(image).save("a.JPG", quality=95)
    else:
        image.save("a.JPG", file_format, quality=95)
    assert compute_mean_error(decode_image("a.JPG"), image.convert("RGB")) < 6


def test_pixel_limit_is_checked_from_header(rgb_image, working_directory):
    rgb_image.save("a.png")
    png_bytes = bytearray((working_directory / "a.png").read_bytes())
    pixel_limit = Image.MAX_IMAGE_PIXELS
    for height, reason in (
        (20_000, "above 250 megapixels"),
        (10_000, "a.png: (?!.*(bomb|megapixels))"),
    ):
        png_bytes[16:24] = struct.pack(">II", 20_000, height)
        png_bytes[29:33] = struct.pack(">I", zlib.crc32(png_bytes[12:29]))
        (working_directory / "a.png").write_bytes(png_bytes)
        with pytest.raises(DecodeError, match=reason):
            decode_image("a.png")
    assert pixel_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("image_size", [(500, 333), (240, 320), (100, 101), (1, 700)])
def test_center_crop_matches_torchvision(image_size, rgb_image):
    from torchvision.transforms import functional

    image = rgb_image.resize(image_size)
    expected = functional.center_crop(functional.resize(image, 235, Image.BICUBIC), 224)
    assert compute_mean_error(crop_center(image, (224, 224), 235 / 224), expected) < 0.05


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("image_size", [(500, 375), (37, 61), (3000, 2), (2400, 1900)], ids=str)
def test_fast_resize_matches_pillow(image_size, interpolation, rng):
    image = Image.fromarray(rng.integers(256, size=(30, 30, 3), dtype=np.uint8)).resize(image_size)
    resample = Image.Resampling[interpolation.upper()]
    cropped_image = crop_center(image, (64, 64), 70 / 64, resample)
    resized_image = image.resize((70, 70), resample).crop((3, 3, 67, 67))
    for ignore_aspect_ratio, expected in ((False, cropped_image), (True, resized_image)):
        pixels = crop_square_rgbx(image, 64, 70, interpolation, ignore_aspect=ignore_aspect_ratio)[
            ..., :3
        ]
        np.testing.assert_allclose(pixels.astype(int), np.asarray(expected), atol=2)


def test_directory_scan_skips_hidden_and_invalid_files(make_image_files, working_directory):
    first_path, *_ = make_image_files(4)
    for ignored_path in (
        "a/._000.png",
        ".ipynb_checkpoints/x.png",
        "__MACOSX/a/x.png",
        "notes.txt",
        "a/bad.jpg",
    ):
        (working_directory / "photos" / ignored_path).parent.mkdir(parents=True, exist_ok=True)
        (working_directory / "photos" / ignored_path).write_text("no image")
    (working_directory / "photos/empty").mkdir()
    (working_directory / "photos/a/loop").symlink_to(working_directory / "photos")
    assert len(FileItems.from_directory("images", working_directory / "photos")) == 5
    with pytest.warns(UserWarning, match="bad.jpg: not an image"):
        batch = fx.read("photos", image_size=8).collect()
    assert batch.values.shape == (4, 3, 8, 8)
    assert batch.labels.tolist() == list("aabb")
    assert batch.ids["path"][0] == "a/" + first_path.name
    assert fx.read("photos/b").collect().labels is None


@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("i4", 2**31 - 1), ("u4", 2**32 - 1)]
    + [("u2", 2**bits - 1) for bits in (8, 10, 12, 14)],
)
def test_high_bit_depth_grayscale_matches_eight_bit(
    dtype, white_level, rgb_image, working_directory
):
    grayscale = rgb_image.convert("L")
    tifffile.imwrite("a.tif", (np.asarray(grayscale) * (white_level / 255)).astype(dtype))
    assert compute_mean_error(decode_image("a.tif"), grayscale.convert("RGB")) < 0.6


@pytest.mark.parametrize("file_format", ["png", "<", ">", "zlib"])
@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_high_bit_depth_color_matches_eight_bit(
    bit_depth, file_format, rgb_image, working_directory
):
    uint16_pixels = (np.asarray(rgb_image) * ((2**bit_depth - 1) / 255)).round().astype("u2")
    if file_format == "png":
        png.from_array(uint16_pixels.reshape(len(uint16_pixels), -1), "RGB;16").save("a.tif")
    else:
        tifffile.imwrite(
            "a.tif",
            uint16_pixels,
            **{"compression" if file_format == "zlib" else "byteorder": file_format},
        )
    assert compute_mean_error(decode_image("a.tif"), rgb_image) < 0.6


def test_dark_image_is_unchanged_and_signed_image_is_rescaled(rgb_image, working_directory):
    grayscale = np.asarray(rgb_image.convert("L"))
    tifffile.imwrite("dark.tif", (grayscale // 20).astype("u2") * 257)
    np.testing.assert_array_equal(np.asarray(decode_image("dark.tif"))[..., 0], grayscale // 20)
    tifffile.imwrite("signed.tif", grayscale.astype("i2") * 8 - 1024)
    expected = (grayscale - grayscale.min()) * (255 / np.ptp(grayscale))
    assert compute_mean_error(np.asarray(decode_image("signed.tif"))[..., 0], expected) < 0.6


def test_inverted_and_signed_tiffs_are_normalized(working_directory):
    ramp = np.tile(np.arange(256), (4, 1))
    tifffile.imwrite("white.tif", (65535 - 257 * ramp).astype("u2"), photometric="miniswhite")
    tifffile.imwrite("signed.tif", (ramp - 128).astype("i1"))
    for file_name in ("white.tif", "signed.tif"):
        np.testing.assert_array_equal(np.asarray(decode_image(file_name))[..., 0], ramp)
