"""The built-in rewards."""

RM_TYPES = ("math",)
