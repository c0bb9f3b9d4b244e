"""NCCL refuses two ranks on one card unless it takes them to be on different hosts."""

import os

os.environ |= {"NCCL_HOSTID": f"process-{os.getpid()}", "NCCL_IB_DISABLE": "1"}
