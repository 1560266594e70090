"""A device plugin for amd.com/gpu. Field numbers are those of k8s.io/kubelet's deviceplugin/v1beta1/api.proto."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

SOCKETS = "unix:/var/lib/kubelet/device-plugins"
CARDS = Path("/sys/bus/pci/drivers/amdgpu")


def field(number, value):
    """A string or a message of under 16 KiB."""
    data = value.encode() if isinstance(value, str) else value
    size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
    return bytes([number << 3 | 2, *size]) + data


def list_and_watch(request, context):
    yield b"".join(field(1, field(1, card.name) + field(2, "Healthy")) for card in CARDS.glob("0000:*"))
    print("offered", flush=True)
    threading.Event().wait()


def allocate(request, context):
    addresses = re.findall(r"0000:\w\w:\w\w\.\d", request.decode(errors="replace"))
    nodes = [f"/dev/dri/{node.name}" for address in addresses for node in (CARDS / address).glob("drm/*")]
    return field(1, b"".join(field(3, field(1, node) + field(2, node) + field(3, "rw")) for node in nodes))


methods = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
}
server = grpc.server(
    ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)]
)
server.add_insecure_port(f"{SOCKETS}/amd.sock")
server.start()
register = grpc.insecure_channel(f"{SOCKETS}/kubelet.sock").unary_unary("/v1beta1.Registration/Register")
register(field(1, "v1beta1") + field(2, "amd.sock") + field(3, "amd.com/gpu"))
server.wait_for_termination()
