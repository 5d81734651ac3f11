"""PIL images.

In a request, an image is all of its state, and its file's bytes while that is open. A response is
stored as pixels and never as a file, because decoding a hostile file is neither safe nor bounded.
"""

import contextlib
import sys
import weakref
from types import MemberDescriptorType
from typing import Any

from servecore.values.classes import attributes_of, native_base
from servecore.values.codec import (
    Children,
    Codec,
    UnsupportedValue,
    dereference,
    expect,
    qualified_name,
)
from servecore.values.types import pil_parts

_BASE_ATTRIBUTES = {"_im", "_mode", "_size", "_readonly", "_exif", "palette", "info"}
# The open file, and the decoders that read it.
_HANDLES = {"fp", "_fp", "map", "png", "ico", "icns", "_decoder"}
_TIFF_TAGS = {"tag", "tag_v2", "ifd"}
_FIELDS = ("im", "palette", "info", "__dict__")


def name_for(value: object) -> bytes | None:
    cls = type(value)
    if cls.__module__.startswith("PIL.") and _derives(cls, "PIL.Image.Image"):
        return b"PIL.Image"
    return pil_parts.NAMES.get(qualified_name(cls))


def codec_for_class(cls: type) -> Codec | None:
    if not _derives(cls, "PIL.Image.Image") or native_base(cls) is not object:
        return None
    if _derives(cls, "PIL.ImageFile.ImageFile"):
        return CODECS[b"PIL.Image"]
    class_ref = weakref.ref(cls)
    return Codec(
        _split, lambda parts: _rebuild(parts, dereference(class_ref)), _FIELDS, split_key=_split_key
    )


def _derives(cls: type, base: str) -> bool:
    return base in map(qualified_name, cls.__mro__)


def _check_version(image: Any) -> None:
    if "_im" not in vars(image):
        raise UnsupportedValue("only the images of Pillow 11 or newer are supported.")


def _other_attributes(image: Any) -> dict[str, Any]:
    found = attributes_of(image)
    is_file = _derives(type(image), "PIL.ImageFile.ImageFile")
    skipped = _BASE_ATTRIBUTES | _HANDLES if is_file else _BASE_ATTRIBUTES
    # `save` leaves these behind, empty.
    skipped = skipped | {name for name in ("encoderinfo", "encoderconfig") if not found.get(name)}
    return {name: found[name] for name in sorted(found.keys() - skipped)}


def _read_file(image: Any) -> bytes | None:
    """Return the bytes of an image's file if it is open, and leave its position as it was."""
    for name in ("fp", "_fp"):
        with contextlib.suppress(ValueError):  # it is closed
            if (file := vars(image).get(name)) is not None:
                position = file.tell()
                file.seek(0)
                data: bytes = file.read()
                file.seek(position)
                return data
    return None


def _split_key(image: Any) -> Children:
    """An open file is not decoded, since a function may still `draft`, `verify` or reject it."""
    _check_version(image)
    if (file := _read_file(image)) is None:
        if vars(image).get("is_animated") and "_decoder" in vars(image):
            raise UnsupportedValue(
                "it has been loaded, so its other frames can no longer be read from its file. "
                "Pass it as Image.open returned it."
            )
        image.load()
    others = {name: pil_parts.comparable(each) for name, each in _other_attributes(image).items()}
    identity = qualified_name(type(image)), image.mode, image.size, image.tell(), file
    pixels = None if vars(image)["_im"] is None else pil_parts.split_pixels(image.im)
    return (identity, pixels, _edited_exif(image)), image.palette, image.info, others


def _exif_in_info(image: Any) -> Any:
    blank = sys.modules["PIL.Image"].Image()
    blank.info = image.info
    return blank.getexif()


def _edited_exif(image: Any) -> Any:
    """Return what `getexif` has cached, unless that is just what it would read from `info`."""
    if (exif := vars(image)["_exif"]) is None:
        return None
    state = pil_parts.comparable(exif)
    return None if state == pil_parts.comparable(_exif_in_info(image)) else state


def _split(image: Any) -> Children:
    _check_version(image)
    if getattr(image, "is_animated", False):
        raise UnsupportedValue(
            "only one of its frames could be stored. Use the bytes of its file, or a list with a "
            "copy of each frame."
        )
    image.load()
    is_edited = "tag_v2" not in vars(image) and _edited_exif(image) is not None
    if is_edited and image.getexif().tobytes() != _exif_in_info(image).tobytes():
        raise UnsupportedValue(
            'its changes to getexif() would be lost. Set info["exif"] = getexif().tobytes().'
        )
    others = _other_attributes(image)
    if _derives(type(image), "PIL.ImageFile.ImageFile"):
        names = [name for name in others if name[0] != "_" and name not in _TIFF_TAGS]
        others = {name: getattr(image, name) for name in [*names, "format", "format_description"]}
    return pil_parts.split_pixels(image.im), image.palette, image.info, others


def _rebuild(children: Children, cls: Any = None) -> Any:
    pixels, palette, info, others = expect(children, tuple, object, dict, dict)
    if palette is not None and qualified_name(type(palette)) != "PIL.ImagePalette.ImagePalette":
        raise ValueError("an image's palette is not an ImagePalette")
    plain = pil_parts.rebuild_pixels(pixels)
    image = object.__new__(cls or type(plain))
    for name, attribute in others.items():
        if isinstance(getattr(type(image), name, None), MemberDescriptorType):
            object.__setattr__(image, name, attribute)
        else:
            vars(image)[name] = attribute
    vars(image).update(vars(plain), palette=palette, info=info)
    return image


CODECS = {b"PIL.Image": Codec(_split, _rebuild, _FIELDS, split_key=_split_key), **pil_parts.CODECS}
