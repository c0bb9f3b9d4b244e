from slime.core.batch import Batch as RolloutBatch
from slime.core.sample import Sample

__all__ = ["RolloutBatch", "Sample"]
