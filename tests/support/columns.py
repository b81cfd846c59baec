"""Comparing batches of columns with batches of samples."""


def plain(value):
    """Without arrays or tensors, and with None for what is masked."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def as_columns(samples):
    names = dict.fromkeys(name for sample in samples for name in sample)
    names = sorted(names, key=("__dataset__", "__index__", "__padding__").__contains__)  # these come last
    return {name: [sample.get(name) for sample in samples] for name in names}


def check_columns_equal_samples(cluster, batch_size, **options):
    """Text tells 1 from 1.0, -0.0 from 0.0 and the order of columns, and finds NaN equal to itself."""
    columns = cluster.readers(batch_size, batch_format="numpy", **options)
    for by_column, by_sample in zip(columns, cluster.readers(batch_size, **options), strict=True):
        for step, (batch, samples) in enumerate(zip(by_column, by_sample, strict=True)):
            assert repr(plain(batch)) == repr(as_columns(samples))
            assert by_column.state_dict() == by_sample.state_dict()
            if step % 5 == 1:  # a batch's form does not depend on what was read along with it
                assert forms(by_column.batch(0, step)) == forms(batch)


def forms(value):
    if isinstance(value, dict):
        return {name: forms(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(forms, value))
    return type(value), getattr(value, "dtype", None), getattr(value, "shape", None)
