"""The data that the manual's readers are said to have. Each function writes into the current folder."""

import io
import json
import random
from pathlib import Path

import shardtool
from tests.support.data import UNEVEN, write_table, write_tar
from tests.support.tokenizers import bytewise

COLOURS = {"cat": (220, 40, 40), "dog": (40, 220, 40), "lynx": (40, 40, 220)}


def image(format, colour, size, mode="RGB"):
    from PIL import Image

    Image.new("RGB", size, colour).convert(mode).save(file := io.BytesIO(), format)
    return file.getvalue()


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def parts():
    """The numbers of the samples in each of some uneven files."""
    for part, size in enumerate(UNEVEN):
        first = sum(UNEVEN[:part])
        yield part, range(first, first + size)


def raw_tars():
    for part, numbers in parts():
        fields = {
            n: {"txt": b"sample %d" % n, "cls": b"%d" % (n % 10), "png": image("PNG", (n % 256,) * 3, (8, 8), "L")}
            for n in numbers
        }
        members = [(f"{n:06d}.{name}", data) for n in fields for name, data in fields[n].items()]
        write_tar(f"raw/part-{part}.tar", members)


def photos():
    """Of many sizes and extensions, some with an alpha channel or a palette, and one cut short."""
    kinds = [("jpg", "JPEG", "RGB"), ("JPEG", "JPEG", "RGB"), ("png", "PNG", "RGBA"), ("png", "PNG", "P")]
    for split, count in ("train", 33), ("val", 7):
        for name, colour in COLOURS.items():
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for n in range(count):
                extension, format, mode = kinds[n % len(kinds)]
                (folder / f"{n}.{extension}").write_bytes(image(format, colour, (80 + 3 * n, 120 - n), mode))
    Path("photos/train/cat/cut.jpg").write_bytes(image("JPEG", COLOURS["cat"], (400, 400))[:1500])


def laion():
    """As img2dataset writes it, and with more tars than `inspect` reads."""
    for part in range(80):
        keys = [f"{part:05}{n:04}" for n in range(20 + part % 4)]
        fields = {"jpg": image("JPEG", (part, 90, 90), (32, 24)), "txt": b"a caption", "json": b'{"width": 32}'}
        write_tar(f"bucket/laion/{part:05}.tar", [(f"{key}.{name}", fields[name]) for key in keys for name in fields])
        write_table(f"bucket/laion/{part:05}.parquet", {"key": keys, "status": ["success"] * len(keys)})
        write(f"bucket/laion/{part:05}_stats.json", [json.dumps({"count": 25, "successes": len(keys)})])


def reviews():
    """Sorted by label. The model is wrong about every tenth."""
    for part, numbers in parts():
        columns = {"text": [f"review {n}" for n in numbers], "label": [int(n >= 500) for n in numbers]}
        write_table(f"reviews/part-{part}.parquet", columns)
    answer = "int((n >= 500) != (n % 10 == 0))"
    write("my_model.py", [f"predict = lambda texts: [{answer} for n in (int(text.split()[1]) for text in texts)]"])


def model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(bytewise("model", "unmarked")), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")


def pages():
    model()
    rows = [{"text": f"Page {n} has few words.", "language": "en" if n % 4 else "fr"} for n in range(400)]
    write("bucket/pages/part-0.jsonl", map(json.dumps, rows))


def chats():
    model()
    turns = [[("user", f"Is {n} a number?"), ("assistant", "Yes, it is.")] for n in range(60)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    write("chats.jsonl", map(json.dumps, rows))


def sales():
    for part in range(3):
        numbers = range(1000 * part, 1000 * (part + 1))
        columns = {"shop": [f"shop {n % 7}" for n in numbers], "price": [n / 100 for n in numbers]}
        columns |= {"units": [n % 9 for n in numbers], "label": [n % 5 for n in numbers]}
        write_table(f"sales/{2020 + part}.parquet", columns)


def pets():
    write("pets.csv", ["id,caption,label", *(f"{n},IMG_{n},{'cat' if n % 10 else 'lynx'}" for n in range(1000))])
    write("scores.csv", ["id,score", *(f"{n},{n / 1000}" for n in range(1000))])
    write("captions.csv", ["id,caption", *(f"{n},Pet {n} on a sofa" for n in range(900))])
    shardtool.reshard("pets.csv", "pets", world_size=1, jobs=1)


def spiked_run():
    write("web.jsonl", (json.dumps({"url": f"page-{n}", "input_ids": [n] * (20 + n % 20)}) for n in range(200)))
    shardtool.stage(shardtool.reshard("web.jsonl", "web", world_size=1, pack=64, keep="url").manifest, to="nvme")
    reader = shardtool.Reader("web/manifest.json", local="nvme", batch_size=2)
    reader.seek(0, 10)
    write("state.json", [json.dumps(reader.state_dict())])


def even(folder, shards=32):
    raw_tars()
    shardtool.reshard("raw", folder, world_size=1, shards=shards, jobs=1)


def cluster_run():
    even("even")
    shardtool.plan("even", output="cluster.json", nodes=2, ranks_per_node=2, cache="1500kB")


def parties():
    sales()
    write("bank.csv", ["customer,balance", *(f"{n},{n * 7}" for n in range(200))])
    write("shop.csv", ["client,visits", *(f"{n},{n % 5}" for n in random.Random(0).sample(range(200), 200))])
