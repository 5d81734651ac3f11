"""The gRPC front end. Its message classes are those of Triton's client package."""

from servecore.extras import require

require("grpc", extra="grpc")
require("tritonclient", extra="grpc")
