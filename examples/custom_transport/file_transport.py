"""A transport through a folder that all nodes can reach.

Train with:  --rollout-data-transport examples.custom_transport.file_transport.FileTransport
Check with:  python -m examples.custom_transport.file_transport
Both need BATCH_FOLDER in the environment of the driver and of Ray's workers.
"""

import os
import tempfile

import numpy as np

from slime.core.errors import UsageError
from slime.transport import Transport


class FileTransport(Transport):
    @classmethod
    def check(cls) -> None:
        if not os.path.isdir(os.environ.get("BATCH_FOLDER", "")):
            raise UsageError("FileTransport needs a folder. Set BATCH_FOLDER to one that all nodes can reach.")

    def put(self, payload: np.ndarray) -> str:
        with tempfile.NamedTemporaryFile(dir=os.environ["BATCH_FOLDER"], prefix="shard-", delete=False) as file:
            file.write(payload.data)
        return file.name

    def get(self, handle: str, into: np.ndarray, timeout: float) -> None:
        with open(handle, "rb") as file:
            file.readinto(into.data)

    def release(self, handle: str) -> None:
        os.unlink(handle)


if __name__ == "__main__":
    from slime.ray.cluster import private_cluster
    from slime.transport.contract import check_contract

    with private_cluster():
        check_contract("examples.custom_transport.file_transport.FileTransport")
