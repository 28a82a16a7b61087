"""Pictures look as they do on screen, and their stand-ins in text and tokens lose nothing."""

import json
import pickle
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from fastgrpo import UserError
from fastgrpo.core import imagefiles
from fastgrpo.core.pictures import Picture, as_parts, pictures_of, relinked, with_pictures
from tests.vlms import noise

WHITE, RED = (255, 255, 255), (255, 0, 0)
# What a camera stores under each EXIF orientation, for a viewer to undo.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORED |= {7: "TRANSVERSE", 8: "ROTATE_270"}


def saved(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def shown(source):
    return Picture.of(source).open()


def with_palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([*RED, 0, 0, 0])
    return image


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright_once(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(0).transpose(Image.Transpose[STORED[orientation]]), format, exif=exif, quality=100)
    for image in (shown(data), shown(Image.open(BytesIO(data))), shown(shown(data))):
        assert image.size == noise(0).size
        assert np.abs(np.array(image, dtype=float) - np.array(noise(0))).mean() < 10


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (saved(Image.new("RGB", (8, 8), (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
        (saved(with_palette()), (0, 0, 0)),
        (saved(with_palette(), transparency=1), WHITE),
        (saved(with_palette(), "GIF", transparency=1), WHITE),
        (saved(Image.new("L", (8, 8), 100)), (100, 100, 100)),
        (saved(Image.new("1", (8, 8), 1)), WHITE),
        (saved(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("F", (8, 8), 0.4), "TIFF"), (102, 102, 102)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF"), RED),
        (saved(Image.new("RGB", (8, 8), RED), icc_profile=b"not a profile"), RED),
    ],
)
def test_each_mode_looks_as_on_screen(data, colour):
    assert shown(data).getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied():
    """In this one, the red and the blue channel have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    image = shown(saved(Image.new("RGB", (8, 8), RED), icc_profile=swapped))
    assert image.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


def test_the_digest_is_that_of_the_pixels():
    same = [saved(noise(0)), saved(noise(0), "BMP"), noise(0), noise(0).convert("RGBA")]
    assert len(set(map(Picture.of, same))) == 1
    others = [noise(1), Image.new("RGB", (4, 6)), Image.new("RGB", (6, 4))]
    assert len(set(map(Picture.of, [same[0], *others]))) == 4
    assert Picture.from_uri(Picture.of(same[0]).uri()) == Picture.of(same[0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (saved(noise(0, (400, 400)), "JPEG")[:2000], "cannot be read"),
        (saved(Image.new("1", (9000, 9000))), "80 million pixels"),
        (saved(Image.new("1", (20000, 20000))), "80 million pixels"),
        (saved(Image.new("1", (500, 2))), "200 times as long"),
    ],
)
def test_what_cannot_be_shown_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        Picture.of(data)


def test_a_file_that_changes_during_a_run_is_not_taken_for_the_old_one(tmp_path):
    noise(0).save(file := tmp_path / "a.png")
    picture = Picture.of(file)
    noise(1).save(file)
    with pytest.raises(UserError, match="has changed"):
        picture.open()


def test_a_thumbnail_does_not_say_where_a_photo_was_taken():
    exif = Image.Exif()
    exif[0x010E] = "at my home"
    picture = Picture.of(saved(noise(0, (900, 600)), "JPEG", exif=exif, comment="at my home"))
    small = imagefiles.from_uri(picture.thumbnail())
    assert b"at my home" not in small
    assert Image.open(BytesIO(small)).size == (256, 171)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 70), st.lists(st.integers(0, 9), max_size=3)), max_size=4))
def test_tokens_survive_json_and_pickle(pieces):
    pictures = [Picture.of(noise(seed)) for seed, _, _ in pieces]
    ids = ()
    for picture, (_, count, text) in zip(pictures, pieces, strict=True):
        assert [token.index for token in picture.tokens(count)] == list(range(count))
        ids += (*text, *picture.tokens(count))
    by_digest = {picture.digest: picture for picture in pictures}
    for again in (relinked(json.loads(json.dumps(ids)), by_digest), pickle.loads(pickle.dumps(ids))):
        assert again == ids
        assert pictures_of(again) == pictures


def test_pictures_fill_slots_or_go_first():
    first, second = Picture.of(noise(0)), Picture.of(noise(1))
    assert with_pictures(["a", "b"], [first, second]) == [f"{first}{second}a", "b"]
    assert with_pictures(["a<image>", "<image>b"], [first, second]) == [f"a{first}", f"{second}b"]
    assert as_parts(f"a{first}{second}") == [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "image"}]
    with pytest.raises(ValueError, match="places for 1 pictures, and the row has 2"):
        with_pictures(["<image>"], [first, second])
