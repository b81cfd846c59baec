import io

import pytest


def picture(format="JPEG", size=(64, 48), **options):
    packed = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", size, "teal").save(packed, format, **options)
    return packed.getvalue()
