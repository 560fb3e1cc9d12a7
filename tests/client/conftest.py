import contextlib
import importlib.util

import pytest

from profile_generation.client.transport import connection, inbox
from profile_generation.client.transport.build_reader import build
from profile_generation.client.transport.clock import Clock
from tests.support.line import Line


@pytest.fixture(scope="module", params=["python", "compiled"])
def reader(request, tmp_path_factory):
    module = None
    if request.param == "compiled":
        library = build(tmp_path_factory.mktemp("reader"), "-Wall", "-Wextra", "-Werror")
        spec = importlib.util.spec_from_file_location("_reader", library)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # The clock keeps the kernel stamping. No pause of a busy machine may pass for a stream that was left open.
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Clock()):
        patch.setattr(inbox, "compiled", module)
        patch.setattr(connection, "_GRACES_NS", (10**12, 10**12))
        with Line() as line:  # the kernel may take a moment to begin
            line.deliver(b"?")
            while not line.near.recvmsg(1, 64)[1]:
                line.deliver(b"?")
        yield request.param
