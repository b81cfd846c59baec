"""Photos as people have them, from a folder, a tar or a table to collated batches."""

import io
import json
import logging
import pickle

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import write_table, write_tar

Image, torch = pytest.importorskip("PIL.Image"), pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

FIELDS = "jpg;jpeg;png;webp;image"
SHAPE = 3, 24, 32


def encoded(format, mode="RGB", size=(32, 24), **options):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise[..., 0].astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(noise)
    image.convert(mode).save(packed := io.BytesIO(), format, **options)
    return packed.getvalue()


def sound_files():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "cat/plain.jpg": encoded("JPEG"),
        "cat/grey.JPG": encoded("JPEG", "L"),
        "cat/cmyk.jpeg": encoded("JPEG", "CMYK"),
        "cat/turned.JPEG": encoded("JPEG", size=(24, 32), exif=exif),
        "cat/trailer.jpg": encoded("JPEG", progressive=True) + b"a phone's own data",
        "cat/bad_exif.png": encoded("PNG", exif=b"Exif\0\0no TIFF header"),
        "dog/alpha.png": encoded("PNG", "RGBA"),
        "dog/palette.png": encoded("PNG", "P"),
        "dog/deep.png": encoded("PNG", "I;16"),
        "dog/misnamed.jpg": encoded("PNG"),
        "dog/web.webp": encoded("WebP"),
    }


SOUND = sound_files()
DAMAGED = {"cat/cut.jpg": encoded("JPEG")[:-200], "dog/cut.png": encoded("PNG")[:-200], "dog/empty.jpg": b""}


def source_of(folder, kind, files):
    labels = [int(name.startswith("dog")) for name in files]
    if kind == "tar":
        pairs = zip(files.items(), labels, strict=True)
        members = [each for file, n in pairs for each in (file, (file[0].partition(".")[0] + ".cls", b"%d" % n))]
        return write_tar(folder / "photos.tar", members)
    if kind == "parquet":
        features = {"image": {"_type": "Image"}, "cls": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
        columns = {"image": [{"bytes": data, "path": name} for name, data in files.items()], "cls": labels}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        return write_table(folder / "photos.parquet", pa.table(columns, metadata=metadata))
    for name, data in files.items():
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "photos" / name).write_bytes(data)
    return folder / "photos"


def staged(folder, kind, files, world_size=1, **options):
    done = shardtool.reshard(source_of(folder, kind, files), folder / "even", world_size=world_size, jobs=1, **options)
    return Cluster(done.manifest, folder)


def image_and_class(sample):
    return {"image": sample["image"], "cls": sample["cls"]}


def transforms():
    return pickle.loads(pickle.dumps([shardtool.decode("torchrgb", image=FIELDS), image_and_class]))


@pytest.fixture(params=["folder", "tar", "parquet"])
def kind(request):
    return request.param


def test_all_kinds_of_image_collate_in_one_field(tmp_path, kind):
    (reader,) = staged(tmp_path, kind, SOUND).readers(len(SOUND), transform=transforms())
    (batch,) = shardtool.Loader(reader, num_workers=1 if kind == "folder" else 0)
    assert batch["image"].shape == (len(SOUND), *SHAPE) and batch["cls"].sum() == 5
    assert batch["image"].mean((1, 2, 3)).tolist() == pytest.approx([0.5] * len(SOUND), abs=0.05)
    assert reader.classes == ([] if kind == "tar" else ["cat", "dog"])


def test_columns_are_joined_row_by_row(tmp_path, kind):
    cluster, decode = staged(tmp_path, kind, SOUND), shardtool.decode("rgb8", image=FIELDS)
    samples, columns = (
        cluster.readers(len(SOUND), transform=decode, batch_format=each)[0].batch(0, 0) for each in ("samples", "numpy")
    )
    assert np.array_equal(columns["image"], [each["image"] for each in samples])
    assert columns.keys() - {"__key__"} == {"image", "cls"}


def test_two_photos_of_one_name_are_not_merged_in_silence(tmp_path):
    files = SOUND | {"cat/plain.png": encoded("PNG")}
    with pytest.raises(shardtool.Error, match=r"plain.jpg: It shares its name with plain.png.*--accept ambiguous"):
        staged(tmp_path, "folder", files)
    (tmp_path / "photos/cat/plain.png").rename(tmp_path / "photos/cat/other.png")
    assert shardtool.reshard(tmp_path / "photos", tmp_path / "even", world_size=1, jobs=1).samples == len(files)


@pytest.mark.parametrize("names", ["1.jpg 1.png 2.jpg 3.jpg 4.jpg", "1.jpg 1.png 2.jpg 2.png 3.jpg 4.png"])
def test_photos_with_masks_need_no_flag(tmp_path, names):
    (reader,) = staged(tmp_path, "folder", dict.fromkeys(names.split(), encoded("PNG"))).readers(9)
    assert len(reader.batch(0, 0)) == 4


def test_inspect_names_the_transform_for_all_the_extensions(tmp_path):
    staged(tmp_path, "folder", {f"cat/{n}.{end}": encoded("PNG") for n, end in enumerate(["JPG", "png", "webp"])})
    assert 'decode("pilrgb", image="jpg;png;webp")' in str(shardtool.inspect(tmp_path / "photos"))


@pytest.mark.parametrize("names", ["jpg,png", ".jpg;.png", ".jpg, .png"])
def test_extensions_may_be_listed_in_the_usual_ways(names):
    assert shardtool.decode(image=names)({"png": b"a", "cls": b"1"}) == {"image": b"a", "cls": 1}


def test_decode_itself_is_no_transform():
    with pytest.raises(shardtool.Error, match="so call it"):
        shardtool.decode({"png": b"a"})


def test_a_field_that_is_not_listed_is_no_bad_sample(tmp_path):
    (reader,) = staged(tmp_path, "folder", SOUND).readers(
        len(SOUND), transform=shardtool.decode("pil", image="jpg;jpeg;png"), skip_bad=True
    )
    with pytest.raises(shardtool.Error, match=r"dog/web has none of the fields jpg;jpeg;png.*webp"):
        list(reader)


@pytest.mark.parametrize("batch_format", ["samples", "numpy"])
def test_the_error_names_the_source_and_both_ways_out(tmp_path, kind, batch_format):
    files = SOUND | {"cat/cut.jpg": DAMAGED["cat/cut.jpg"]}
    (reader,) = staged(tmp_path, kind, files).readers(len(files), transform=transforms(), batch_format=batch_format)
    source = "cat/cut.jpg row 0" if kind == "folder" else f"photos.{kind} row 11"
    with pytest.raises(shardtool.Error, match=rf"truncated.*skip_bad=True.*--measure.*shard.*, from {source}\)"):
        list(shardtool.Loader(reader))


@pytest.mark.parametrize(("batch_size", "remainder"), [(1, "even"), (3, "even"), (3, "pad"), (3, "mask")])
def test_skipping_is_told_and_keeps_the_ranks_even(tmp_path, caplog, batch_size, remainder):
    def own(sample):
        return shardtool.decode("rgb8", image=FIELDS)(sample)

    cluster = staged(tmp_path, "folder", SOUND | DAMAGED, world_size=2)
    readers = cluster.readers(batch_size, transform=own, skip_bad=True, remainder=remainder)
    with caplog.at_level(logging.WARNING, "shardtool"):
        first, second = map(list, readers)
    assert len(first) == len(second) == len(readers[0]) and all(first + second)
    assert {each["__key__"] for batch in first + second for each in batch} == {name.split(".")[0] for name in SOUND}
    assert sum(each.stats()["skipped"] for each in readers) == len(DAMAGED)
    assert all(f"from {name} row 0. The field" in caplog.text for name in DAMAGED)


def test_columns_cannot_skip(tmp_path):
    with pytest.raises(shardtool.Error, match='skip_bad needs batch_format="samples"'):
        shardtool.Reader(tmp_path, local=tmp_path, batch_size=1, batch_format="numpy", skip_bad=True)


def test_measuring_finds_the_damaged_ones(tmp_path, kind):
    staged(tmp_path, kind, SOUND | DAMAGED)
    source = r"(cat|dog)/(cut|empty)\.\w+ row 0" if kind == "folder" else rf"photos\.{kind} row 1[123]"
    with pytest.raises(shardtool.Error, match=rf"from {source}: .*--accept missing"):
        shardtool.annotate(tmp_path / "even", measure=True, jobs=1)
    shardtool.annotate(tmp_path / "even", measure=True, accept="missing", jobs=1)
    shardtool.plan(tmp_path / "even", output=tmp_path / "sound.json", world_size=1, where="width IS NOT NULL")
    (reader,) = Cluster(tmp_path / "sound.json", tmp_path).readers(99, transform=transforms())
    assert [batch["image"].shape for batch in shardtool.Loader(reader)] == [(len(SOUND), *SHAPE)]


def test_reshard_can_leave_the_damaged_ones_out(tmp_path, kind):
    with pytest.raises(shardtool.Error, match=r"photos.*refused it: .*cannot be read as image.*--skip-bad"):
        staged(tmp_path, kind, SOUND | DAMAGED, map="shardtool:check_images")
    (reader,) = staged(tmp_path, kind, SOUND | DAMAGED, map="shardtool:check_images", skip_bad=True).readers(99)
    stored = [shardtool.decode(image=FIELDS)(each)["image"] for each in reader.batch(0, 0)]
    assert sorted(each["bytes"] if kind == "parquet" else each for each in stored) == sorted(SOUND.values())
    assert len(json.loads((tmp_path / "even/index.json").read_text())["resharding"]["skipped"]) == len(DAMAGED)
    assert reader.classes == ([] if kind == "tar" else ["cat", "dog"])
