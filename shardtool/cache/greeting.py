"""Making contact with each store early in a run.

An outage is waited out only if the store has answered before, and a reader whose peers fetch for it may never ask.
"""

import threading

from shardtool.core import urls
from shardtool.documents.dataset import Dataset
from shardtool.documents.staged_shards import LocalShare
from shardtool.storage import Storage
from shardtool.storage.backend import GaveUp

_SECONDS_TO_ANSWER, _SECONDS_BETWEEN_GREETINGS = 3.0, 10.0


def greet_stores(share: LocalShare, storage: Storage, has_ended: threading.Event) -> None:
    """Ask each store that has not answered yet for one shard. One that is down is asked again in the background."""
    storage, has_asked = storage.impatient().until(has_ended), threading.Event()

    def is_down(dataset: Dataset) -> bool:
        try:
            if not storage.has_reached(root := dataset.locate(storage, share.url)):
                storage.stat(urls.join(root, dataset.shards[0].path))
        except Exception as error:  # The store may never be needed. If it is, a fetch reports the fault.
            return isinstance(error, GaveUp)
        return False

    def greet() -> None:
        down = list(filter(is_down, share.manifest.datasets))
        has_asked.set()
        while down and not has_ended.wait(_SECONDS_BETWEEN_GREETINGS):
            down = list(filter(is_down, down))

    threading.Thread(target=greet, name="shardtool-greeting", daemon=True).start()
    has_asked.wait(_SECONDS_TO_ANSWER)
