"""What a PIL image is made of: its pixels, its palette, and the types found in its metadata."""

import importlib
import sys
from operator import attrgetter
from typing import Any

from servecore.values.codec import Children, Codec, UnsupportedValue, expect, qualified_name

_MAX_EMPTY_SIDE = 1 << 10  # an image with no pixels still allocates a pointer for each row


def _module(name: str) -> Any:
    """Return one of Pillow's modules, by a fixed name, if the program has imported Pillow."""
    if "PIL.Image" not in sys.modules:
        raise LookupError("PIL.Image has not been imported")
    return importlib.import_module(f"PIL.{name}")


def split_pixels(core: Any) -> Children:
    """Return the mode, size, pixels and palette of the C object that is an image's `im`."""
    try:
        mode = core.getpalettemode()
        palette = mode, core.getpalette(mode, mode)
    except ValueError:
        palette = None
    if core.mode == "1":  # its pixels are whole bytes, which `tobytes` would reduce to bits
        return core.mode, core.size, bytes(list(core)), palette
    image = _module("Image").Image()
    image.im, vars(image)["_mode"], vars(image)["_size"] = core, core.mode, core.size
    return core.mode, core.size, image.tobytes(), palette


def rebuild_pixels(parts: Children) -> Any:
    """Return a plain image whose `im` is what `split_pixels` described."""
    mode, size, data, palette = expect(parts, str, tuple, bytes, object)
    width, height = expect(size, int, int)
    if width * height > len(data) or max(size) > max(len(data), _MAX_EMPTY_SIDE):
        raise ValueError("an image is larger than its data")
    if mode == "1":
        image = _module("Image").new(mode, size)
        image.putdata(data)
    else:
        image = _module("Image").frombytes(mode, size, data)
    if palette is not None:
        palette_mode, colours = expect(palette, str, bytes)
        if mode not in ("P", "PA"):
            raise ValueError(f"an image of mode {mode} has a palette")
        image.im.putpalette(palette_mode, palette_mode, colours)
    return image


def comparable(value: Any) -> Any:
    """Return a tree in place of one of Pillow's internal objects. Other values are unchanged."""
    match qualified_name(type(value)):
        case "ImagingCore":
            return split_pixels(value)
        case "PIL.Image.Exif":
            state = vars(value)
            tags = {tag: value[tag] for tag in sorted(value)}
            return tags, state["_ifds"], state["_hidden_data"], state["_loaded_exif"]
        case name if name.startswith("PIL.TiffImagePlugin.ImageFileDirectory"):
            return {tag: (value[tag], value.tagtype.get(tag)) for tag in sorted(value)}
    return value


def _split_palette(palette: Any) -> Children:
    if unknown := vars(palette).keys() - {"mode", "rawmode", "dirty", "_palette", "_colors"}:
        raise UnsupportedValue(f"its attribute {min(unknown)!r} would be lost.")
    if type(palette.palette) not in (bytes, bytearray, list, tuple):
        raise UnsupportedValue(f"its colours are in a {type(palette.palette).__name__}.")
    return palette.mode, palette.rawmode, palette.dirty, palette.palette


def _rebuild_palette(children: Children) -> Any:
    palette = _module("ImagePalette").ImagePalette()
    palette.mode, palette.rawmode, palette.dirty, palette.palette = children
    _split_palette(palette)  # checks the type of its colours
    return palette


def _rebuild_rational(children: Children) -> Any:
    rational = _module("TiffImagePlugin").IFDRational(0)
    for name, child in zip(_RATIONAL, children, strict=True):
        setattr(rational, name, child)
    return rational


def _rebuild_text(children: Children) -> Any:
    return _module("PngImagePlugin").iTXt(*expect(children, str, object, object))


_RATIONAL = ("_numerator", "_denominator", "_val")
NAMES = {
    "PIL.ImagePalette.ImagePalette": b"PIL.ImagePalette",
    "PIL.TiffImagePlugin.IFDRational": b"PIL.IFDRational",
    "PIL.PngImagePlugin.iTXt": b"PIL.iTXt",
}
CODECS = {
    b"PIL.ImagePalette": Codec(_split_palette, _rebuild_palette),
    b"PIL.IFDRational": Codec(attrgetter(*_RATIONAL), _rebuild_rational),
    b"PIL.iTXt": Codec(lambda text: (str.__str__(text), text.lang, text.tkey), _rebuild_text),
}
