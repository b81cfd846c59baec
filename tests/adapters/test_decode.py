import gzip
import io
import pickle

import numpy as np
import pytest

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import write_table

Image = pytest.importorskip("PIL.Image")
torch = pytest.importorskip("torch")
webdataset = pytest.importorskip("webdataset")
pytestmark = pytest.mark.frameworks

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


PNG = written(lambda file: Image.fromarray(PIXELS).save(file, "png"))


@pytest.mark.parametrize("spec", webdataset.autodecode.imagespecs)
def test_images_are_what_webdataset_makes_of_them(spec):
    image = pickle.loads(pickle.dumps(shardtool.decode(spec)))({"left.png": PNG})["left.png"]
    reference = webdataset.imagehandler(spec)("png", PNG)
    assert type(image) is type(reference)
    assert np.array_equal(np.asarray(image), np.asarray(reference))


@pytest.mark.parametrize("spec", ["pil", "rgb8"])
def test_a_photo_is_turned_as_its_camera_says(spec):
    exif = Image.Exif()
    exif[274] = 6
    data = written(lambda file: Image.fromarray(PIXELS).save(file, "png", exif=exif))
    assert np.array_equal(shardtool.decode(spec)({"png": data})["png"], np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("pil", [[100, 1000, 60_000]]),
        ("l", np.array([[100, 1000, 60_000]]) / 65_535),
        ("pill", [[0, 4, 233]]),
        ("torchrgba8", [[[0, 4, 233]]] * 3 + [[[255] * 3]]),
    ],
)
def test_sixteen_bits_are_kept_or_scaled_but_never_clipped(spec, expected):
    data = written(lambda file: Image.fromarray(np.array([[100, 1000, 60_000]], np.uint16)).save(file, "png"))
    assert np.asarray(shardtool.decode(spec)({"png": data})["png"]) == pytest.approx(np.array(expected))


def test_floats_have_no_range_to_scale_by():
    sample = {"tiff": written(lambda file: Image.fromarray(np.array([[0.5, 900]], np.float32)).save(file, "tiff"))}
    with pytest.raises(shardtool.Error, match='only the spec "pil" keeps them'):
        shardtool.decode("rgb8")(sample)
    assert np.asarray(shardtool.decode("pil")(sample)["tiff"]).tolist() == [[0.5, 900]]


def test_fields_are_decoded_by_extension():
    sample = {"__key__": "a", "cls": b"0", "txt.gz": gzip.compress("é".encode()), "json": b'{"a": 1}', "wav": b"?"}
    decoded = shardtool.decode()(sample | {"png": PNG, "id": 3, "npy": written(lambda file: np.save(file, PIXELS))})
    assert np.array_equal(decoded.pop("npy"), PIXELS)
    assert decoded == {"__key__": "a", "cls": 0, "txt.gz": "é", "json": {"a": 1}, "wav": b"?", "png": PNG, "id": 3}


def test_a_batch_of_columns_is_decoded_column_by_column():
    batch = shardtool.decode("rgb8")(
        {"__key__": ["a", "b"], "png": [PNG, PNG], "cls": [b"3", b"4"], "txt": [b"x", None]}
    )
    assert np.array_equal(batch["png"], [PIXELS, PIXELS]) and batch["png"].shape == (2, 2, 3, 3)
    assert (batch["cls"].tolist(), batch["txt"], batch["__key__"]) == ([3, 4], ["x", None], ["a", "b"])


@pytest.mark.parametrize("name", ["pkl", "pickle", "pyd", "pth", "pt", "txt.pkl"])
def test_pickles_stay_bytes(name):
    data = written(lambda file: torch.save([1], file)) if name.startswith("pt") else pickle.dumps([1])
    assert shardtool.decode("pil")({name: data, f"{name}.gz": gzip.compress(data)}) == {name: data, f"{name}.gz": data}


@pytest.mark.parametrize(("name", "save"), [("npy", np.save), ("npz", np.savez), ("npz", lambda file, x: x.dump(file))])
def test_object_arrays_are_refused(name, save):
    data = written(lambda file: save(file, np.array([{}], dtype=object)))
    for sample in {name: data}, {f"{name}.gz": gzip.compress(data)}:
        with pytest.raises(shardtool.Error, match=rf"The field {name}\S* cannot be decoded: .*pickle"):
            shardtool.decode("pil")(sample)


def test_a_broken_image_names_its_field():
    with pytest.raises(shardtool.Error, match="The field jpg cannot be decoded: cannot identify image"):
        shardtool.decode("pil")({"jpg": b"not an image"})


def test_an_unknown_spec_lists_the_known():
    with pytest.raises(shardtool.Error, match=r"The image spec must be one of .*torchrgb.*, not 'jpeg'"):
        shardtool.decode("jpeg")


def file_of(data=PNG, path="a.png"):
    return {"bytes": data, "path": path}


def is_the_image(value):
    return isinstance(value, Image.Image) and np.array_equal(np.asarray(value), PIXELS)


@pytest.mark.parametrize("column", ["image", "txt", "__x__"])
@pytest.mark.parametrize("path", ["a.png", "A.PNG", "a.jpg", None, "", "v1.json/id", "a.2", "https://x/a.png?v=1.txt"])
def test_an_embedded_image_is_decoded_whatever_its_names(column, path):
    assert is_the_image(shardtool.decode("pil")({column: file_of(path=path)})[column])


@pytest.mark.parametrize("format", ["jpeg", "gif", "webp", "tiff", "bmp", "ppm"])
def test_an_image_without_a_path_is_known_by_its_first_bytes(format):
    data = written(lambda file: Image.fromarray(PIXELS).save(file, format))
    assert shardtool.decode("rgb8")({"x": file_of(data, None)})["x"].shape == (2, 3, 3)


def test_embedded_files_are_decoded_within_lists_and_structs():
    sample = {
        "list": [None, file_of()],
        "struct": {"n": [1], "left": file_of()},
        "null": None,
        "void": file_of(None, None),
    }
    decoded = shardtool.decode("pil")(sample)
    assert is_the_image(decoded["list"].pop()) and is_the_image(decoded["struct"].pop("left"))
    assert decoded == {"list": [None], "struct": {"n": [1]}, "null": None, "void": None}
    assert sample["struct"]["left"] == file_of()


def test_a_batch_of_embedded_files_is_a_column_like_a_tars():
    batch = {"one": [file_of(), file_of()], "holed": [None, file_of()], "many": [[file_of()] * 3, []]}
    decoded = shardtool.decode("rgb8")(batch)
    assert np.array_equal(decoded["one"], [PIXELS] * 2) and decoded["one"].shape == (2, 2, 3, 3)
    assert decoded["holed"][0] is None and np.array_equal(decoded["holed"][1], PIXELS)
    assert list(map(np.shape, decoded["many"])) == [(3, 2, 3, 3), (0,)]


def test_what_no_handler_takes_stays_as_it_is():
    sample = {
        "image": file_of(),
        "pickle": file_of(pickle.dumps([1]), "a.pkl"),
        "text": file_of(b"\xff", "a.bin"),
        "audio": file_of(None, "a.wav"),
        "other": file_of(b"a", "a.txt") | {"size": 1},
        "size": file_of(3, "a.txt"),
        "numbers": [[1, 2], [3, 4]],
    }
    assert shardtool.decode()(sample) == sample


def test_handlers_serve_tar_fields_and_embedded_files_alike():
    wav = b"RIFF\0\0\0\0WAVE"
    sample = {"wav": wav, "a": file_of(wav, "A.WAV"), "b": file_of(wav, None), "c.wav": file_of(b"?", None)}
    length = webdataset.handle_extension("wav", len)
    assert shardtool.decode(None, length)(sample) == {"wav": 12, "a": 12, "b": 12, "c.wav": 1}
    sample = {"image": file_of(), "note": file_of(gzip.compress(b"hi"), "a.TXT.gz"), "wav": wav}
    decoded = shardtool.decode("pil", length)(sample)
    assert is_the_image(decoded.pop("image")) and decoded == {"note": "hi", "wav": 12}
    with pytest.raises(shardtool.Error, match="'rgb8' is no handler"):
        shardtool.decode("pil", "rgb8")


def test_an_embedded_image_that_is_broken_or_absent_names_its_column_and_path():
    with pytest.raises(shardtool.Error, match=r"The field image \(a.png\) cannot be decoded: cannot identify"):
        shardtool.decode("pil")({"image": file_of(b"not an image")})
    with pytest.raises(shardtool.Error, match=r"The field image has the path 'a.png' but no bytes"):
        shardtool.decode("pil")({"image": file_of(None)})


def test_an_image_column_of_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    image = Image.fromarray(PIXELS)
    features = datasets.Features({"image": datasets.Image(), "views": datasets.List(datasets.Image())})
    table = datasets.Dataset.from_dict({"image": [image, None], "views": [[], [image]]}, features).data.table
    source = write_table(tmp_path / "raw" / "0.parquet", table)
    cluster = Cluster(shardtool.plan(source, output=tmp_path / "plan.json", world_size=1).manifest, tmp_path)
    options = {"shuffle": False, "transform": shardtool.decode("pil")}
    ((first, second),) = cluster.readers(2, **options)[0]
    assert is_the_image(first["image"]) and is_the_image(second["views"][0]) and second["image"] is None
    (batch,) = cluster.readers(2, batch_format="numpy", **options)[0]
    assert batch == {name: [first[name], second[name]] for name in features}
