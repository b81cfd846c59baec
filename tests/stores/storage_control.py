"""The one call that gcsfs makes over gRPC for an ordinary bucket. Usage: storage_control.py PORT LOG"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def get_storage_layout(request, context):
    with open(sys.argv[2], "ab") as log:
        log.write(request + b"\n")
    return b""  # every field has its default, so the bucket is neither zonal nor hierarchical


if __name__ == "__main__":
    methods = {"GetStorageLayout": grpc.unary_unary_rpc_method_handler(get_storage_layout)}
    service = grpc.method_handlers_generic_handler("google.storage.control.v2.StorageControl", methods)
    server = grpc.server(ThreadPoolExecutor(2), [service])
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
