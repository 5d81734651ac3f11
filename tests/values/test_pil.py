"""An image's key covers all that affects decoding or converting it, and a hit converts alike."""

import asyncio
import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

ORIENTATION = 0x0112
FORMATS = ["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "ICO", "PPM", "TGA", "PCX", "JPEG2000"]
MODES = ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV"]
MODES += ["I", "I;16", "I;16B", "F"]


class Tagged(Image.Image):
    pass


def noise(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


def reopened(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return Image.open(io.BytesIO(file.getvalue()))


def animation(format, last):
    return reopened(noise(), format, save_all=True, append_images=[noise(last)])


def indexed(colour=(255, 0, 0), rawmode="RGB", **info):
    image = Image.new("P", (2, 3))
    image.putpalette(colour, rawmode)
    image.info.update(info)
    return image


def turned(format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return reopened(noise(), format, exif=exif)


def tagged(label):
    image = noise()
    image.__class__, image.label = Tagged, label
    return image


def after(image, change):
    change(image)
    return image


def fade(image):
    image.load()
    image.im.putpalettealpha(0, 7)


def with_text(language):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("title", "chat", language)
    return reopened(noise(), "PNG", pnginfo=text)


def seen(image):
    """Return what a model's preprocessing would see."""
    upright = ImageOps.exif_transpose(image)
    return image.mode, image.format, upright.size, upright.convert("RGBA").tobytes(), image.info


STILLS = {
    "red": indexed,
    "blue": lambda: indexed((0, 0, 255)),
    "palette with alpha": lambda: indexed((255, 0, 0, 9), "RGBA"),
    "transparent": lambda: indexed(transparency=0),
    "alpha set on the palette": lambda: after(indexed(), fade),
    "colour profile": lambda: indexed(icc_profile=b"profile"),
    "grey": lambda: Image.new("L", (2, 3)),
    "grey on its side": lambda: Image.new("L", (3, 2)),
    "empty": lambda: Image.new("L", (0, 3)),
    "noise": noise,
    "subclass a": lambda: tagged("a"),
    "subclass b": lambda: tagged("b"),
    "English text": lambda: with_text("en"),
    "French text": lambda: with_text("fr"),
    "draft": lambda: after(reopened(noise(), "JPEG"), lambda i: i.draft("RGB", (8, 8))),
    "grey draft": lambda: after(reopened(noise(), "JPEG"), lambda i: i.draft("L", None)),
    **{format: lambda f=format: reopened(noise(), f) for format in FORMATS},
    **{f"other {format}": lambda f=format: reopened(noise(1), f) for format in FORMATS},
    **{
        f"painted {format}": lambda f=format: after(
            reopened(noise(), f), lambda i: i.putpixel((0, 0), 1)
        )
        for format in FORMATS
    },
    **{
        f"{format} orientation {n}": lambda f=format, n=n: turned(f, n)
        for format in ("JPEG", "PNG", "WEBP", "TIFF")
        for n in (1, 6)
    },
}
ONLY_REQUESTS = {
    "edited EXIF": lambda: after(noise(), lambda i: i.getexif().update({ORIENTATION: 3})),
    **{
        f"{format} ending in {last} at {frame}": lambda f=format, last=last, frame=frame: after(
            animation(f, last), lambda i: i.seek(frame)
        )
        for format in ("GIF", "PNG", "TIFF", "WEBP", "MPO")
        for last, frame in [(1, 0), (2, 0), (1, 1)]
    },
}
IMAGES = STILLS | ONLY_REQUESTS


def test_images_that_differ_quietly_have_their_own_keys(cache):
    keys = {name: cache.key(make(), model="m") for name, make in IMAGES.items()}
    assert [
        pair for pair in itertools.combinations(keys, 2) if keys[pair[0]] == keys[pair[1]]
    ] == []


@pytest.mark.parametrize("name", IMAGES)
def test_image_made_again_hits_and_is_seen_unchanged(cache, name):
    look = cache.memoize()(seen)
    assert look(IMAGES[name]()) == look(IMAGES[name]()) == seen(IMAGES[name]())
    assert cache.stats().hits == 1


@pytest.mark.parametrize("name", STILLS)
def test_hit_converts_like_the_original(round_trip, name):
    assert seen(round_trip(STILLS[name]())) == seen(after(STILLS[name](), lambda i: i.load()))


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_comes_back(round_trip, mode):
    image = Image.frombytes(mode, (3, 2), bytes(range(100, 200)))
    hit = round_trip(image)
    assert (hit.mode, hit.size, hit.tobytes()) == (mode, (3, 2), image.tobytes())


def test_subclass_comes_back_with_its_attributes(round_trip):
    hit = round_trip(tagged("a"))
    assert (type(hit), hit.label) == (Tagged, "a")


def test_function_can_still_verify_draft_and_seek(cache):
    assert cache.memoize()(lambda image: image.verify())(reopened(noise(), "PNG")) is None
    draft = cache.memoize()(lambda image: image.draft("RGB", (8, 8)) and image.size)
    assert draft(reopened(noise(), "JPEG")) == (8, 8)
    last = cache.memoize()(lambda image: image.seek(1) or image.tobytes())
    for seed in (1, 2):
        assert last(animation("TIFF", seed)) == noise(seed).tobytes()


def test_file_that_is_rewritten_gets_a_new_key(cache, tmp_path):
    keys = set()
    for seed in (0, 1):
        noise(seed).save(tmp_path / "photo.jpg")
        with Image.open(tmp_path / "photo.jpg") as image:
            keys.add(cache.key(image, model="m"))
    assert len(keys) == 2


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_async_function_caches_a_loaded_image(cache, format):
    @cache.memoize()
    async def look(image):
        return seen(image)

    for _ in range(2):
        asyncio.run(look(after(turned(format, 6), lambda i: i.load())))
    assert cache.stats().hits == 1


@pytest.mark.parametrize("name", ONLY_REQUESTS)
def test_response_that_would_lose_frames_or_exif_is_refused(round_trip, name):
    with pytest.raises(TypeError, match=r"one of its frames|changes to getexif"):
        round_trip(ONLY_REQUESTS[name]())


def test_advice_on_edited_exif_works(round_trip):
    image = ONLY_REQUESTS["edited EXIF"]()
    image.info["exif"] = image.getexif().tobytes()
    assert round_trip(image).getexif()[ORIENTATION] == 3
