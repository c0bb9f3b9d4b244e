from slime.trainer.data_parallel import DataParallelPolicy

__all__ = ["DataParallelPolicy"]
