"""`servecore serve` with gRPC on a free port, and Triton's client for it."""

import queue
import re

import grpc
import serving
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype
from waiting import DEADLINE

# By default, the channels of one process share a connection.
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


def as_inputs(**arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def was_cached(result):
    return result.get_response().parameters["cached"].bool_param


class Results(queue.Queue):
    """A callback for `async_infer` and `start_stream`."""

    def __call__(self, result, error):
        self.put(result if error is None else error)

    def next(self):
        return self.get(timeout=DEADLINE)


class Server(serving.Server):
    def __init__(self, models, *flags, **options):
        super().__init__(models, "--grpc-port=0", *flags, **options)

    def wait_until_serving(self):
        super().wait_until_serving()
        found = re.search(r"^Serving gRPC on (.+:(\d+)).*\nServing on ", self.stdout, re.MULTILINE)
        self.grpc_address, self.grpc_port = found[1], int(found[2])

    def grpc_client(self, **options):
        """Return an unchanged `tritonclient.grpc` client."""
        return self.enter_context(triton.InferenceServerClient(self.grpc_address, **options))

    def channel(self):
        """For what Triton's client cannot send."""
        return self.enter_context(grpc.insecure_channel(self.grpc_address, OWN_CONNECTION))

    def stub(self):
        return service_pb2_grpc.GRPCInferenceServiceStub(self.channel())

    def pending(self, model):
        return self.metrics()["nv_inference_pending_request_count", model, "1"]
