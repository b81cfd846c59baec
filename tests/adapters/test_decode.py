import gzip
import io
import pickle

import numpy as np
import pytest

import shardtool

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
