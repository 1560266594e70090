"""A kubelet's PodResources service on grpcio, which shares no code with the exporter's client."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.json_format import ParseDict
from grpc_tools import protoc

SOCKET = "var/lib/kubelet/pod-resources/kubelet.sock"


@cache
def _messages():
    here = Path(__file__).parent
    with tempfile.NamedTemporaryFile() as output:
        assert (
            protoc.main(["protoc", f"-I{here}", f"--descriptor_set_out={output.name}", "podresources.proto"])
            == 0
        )
        files = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    return message_factory.GetMessages(files)


def pod(name, *ids, resource="vendor.example/card", claim=None):
    container = {
        "name": "main",
        "cpu_ids": [1, 2],
        "devices": [{"resource_name": resource, "device_ids": ids}],
    }
    if claim:
        container["dynamic_resources"] = [{"claim_name": "claim", "claim_resources": [claim]}]
    return {"name": name, "namespace": "team", "containers": [container]}


class Kubelet:
    def __init__(self, root):
        self.pods, self.offered = [], []
        self.answering = threading.Event()
        self.answering.set()
        self._path = root / SOCKET
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(4))
        method = grpc.unary_unary_rpc_method_handler(self._list)
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(
                    "v1.PodResourcesLister",
                    {
                        "List": method,
                        "GetAllocatableResources": grpc.unary_unary_rpc_method_handler(self._offer),
                    },
                )
            ]
        )
        self._server.add_insecure_port(f"unix:{self._path}")
        self._server.start()

    def close(self):
        self.answering.set()
        self._server.stop(0).wait()

    def _list(self, request, context):
        self.answering.wait()
        return ParseDict({"pod_resources": self.pods}, _messages()["v1.Listing"]()).SerializeToString()

    def _offer(self, request, context):
        return ParseDict({"devices": self.offered}, _messages()["v1.Allocatable"]()).SerializeToString()
