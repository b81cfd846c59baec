"""moto's S3 on loopback: python moto_s3.py PORT

`moto.server` works out for each request which service is meant, and that takes longer than answering it.
"""

import logging
import sys

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple

if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
