from slime.data.loss_masks import MultiTurnLossMaskGenerator

__all__ = ["MultiTurnLossMaskGenerator"]
