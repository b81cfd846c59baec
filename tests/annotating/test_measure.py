"""`annotate --measure`"""

import io
import sys

import numpy as np
import pytest

import shardtool
from tests.annotating.support import annotations
from tests.inspection.pictures import picture
from tests.support.data import write_table, write_tar

av, Image = pytest.importorskip("av"), pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.frameworks


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def sound(format, codec, file=io.BytesIO, **options):
    """Two seconds, which begin in silence so that a variable bit rate varies."""
    values = np.random.default_rng(0).integers(-9000, 9000, (1, 32_000), np.int16) * (np.arange(32_000) > 16_000)
    with av.open(packed := file(), "w", format, options=options) as out:
        stream = out.add_stream(codec, 16_000, layout="mono", options={"abr": "1"} if codec == "mp3" else {})
        frame = av.AudioFrame.from_ndarray(values.astype(np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        out.mux([*stream.encode(frame), *stream.encode()])
    return packed.getvalue()


def film(format, codec, rotation=0, **options):
    with av.open(packed := io.BytesIO(), "w", format, options=options) as out:
        stream = out.add_stream(codec, 5, width=64, height=48)
        if rotation:
            stream.set_display_rotation(rotation)
        for _ in range(10):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))))
        out.mux(stream.encode())
    return packed.getvalue()


def turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture(format, (64, 48), exif=exif)


def measured(tmp_path, files, **options):
    """`files` are the members of a tar, or the columns of a table."""
    source = (
        write_tar(tmp_path / "a.tar", files) if isinstance(files, list) else write_table(tmp_path / "a.arrow", files)
    )
    shardtool.inspect(source, save_index=tmp_path / "index.json")
    shardtool.annotate(tmp_path / "index.json", measure=True, **options)
    return annotations(tmp_path / "index.json").to_pydict()


def test_images_are_measured_the_right_way_up(tmp_path):
    upright = [picture(format, (64, 48)) for format in ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "PPM")]
    images = upright + [turned(format) for format in ("JPEG", "PNG", "WebP", "TIFF")]
    found = measured(tmp_path, [(f"{n}.jpg", data) for n, data in enumerate(images)])
    assert found == {"width": [64] * 7 + [48] * 4, "height": [48] * 7 + [64] * 4}


def test_recordings(tmp_path):
    exact = [sound("wav", "pcm_s16le"), sound("flac", "flac"), sound("ogg", "libopus"), sound("mp3", "mp3")]
    exact += [sound("wav", "pcm_s16le", Pipe), sound("flac", "flac", Pipe)]
    padded = [sound("ipod", "aac"), sound("adts", "aac"), sound("mp3", "mp3", write_xing="0")]
    padded.append(sound("webm", "libopus", live="1"))
    found = measured(tmp_path, {"audio": [{"bytes": data, "path": None} for data in exact + padded]})
    assert list(found) == ["duration"] and found["duration"][:6] == pytest.approx([2] * 6, abs=0.01)
    assert found["duration"][6:] == pytest.approx([2] * 4, abs=0.13)


def test_films(tmp_path):
    films = [film("mp4", "mpeg4"), film("webm", "libvpx"), film("webm", "libvpx", live="1"), film("mp4", "mpeg4", 90)]
    found = measured(tmp_path, {"video": films, "other": [b"\0"] * 4}, columns="seconds=duration,width")
    assert found == {"seconds": [2.0] * 4, "width": [64, 64, 64, 48]}


@pytest.mark.parametrize(("name", "data"), [("jpg", b"\xff\xd8\xff"), ("wav", b"#EXTM3U\n"), ("txt", b"no media")])
def test_an_unreadable_file_is_named_unless_it_is_accepted(tmp_path, name, data):
    files = [("good.png", picture("PNG", (3, 2))), (f"bad.{name}", data)]
    with pytest.raises(shardtool.Error, match=rf"a\.tar, row 1 \(bad\): .*{name}.*--accept missing"):
        measured(tmp_path, files)
    assert measured(tmp_path, files, accept="missing") == {"width": [3, None], "height": [2, None]}


def test_media_that_disagree_need_a_choice(tmp_path):
    files = [
        ("a.jpg", picture("JPEG", (8, 6))),
        ("a.mask.png", picture("PNG", (4, 3))),
        ("a.wav", sound("wav", "pcm_u8")),
    ]
    with pytest.raises(shardtool.Error, match=r"'jpg' and 'mask.png' differ in their width.*--media-column"):
        measured(tmp_path, files)
    assert measured(tmp_path, files, media_column="mask.png") == {"width": [4], "height": [3]}


def test_a_function_sees_the_measures_of_the_same_command(tmp_path):
    found = measured(tmp_path, [("a.png", picture("PNG", (4, 2)))], map=lambda s: {"ratio": s["width"] / s["height"]})
    assert found == {"width": [4], "height": [2], "ratio": [2.0]}


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    files = [("a.wav", sound("wav", "pcm_u8"))]
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(shardtool.Error, match=r"pip install 'shardtool\[media\]'"):
        measured(tmp_path, files, accept="missing")


def test_bytes_that_begin_like_media_by_chance_are_left_alone(tmp_path):
    columns = {"image": [picture("PNG", (4, 2))] * 3, "embedding": [b"ab", b"\xff\xfb\x90\0", b"cd"]}
    assert measured(tmp_path, columns) == {"width": [4] * 3, "height": [2] * 3}
