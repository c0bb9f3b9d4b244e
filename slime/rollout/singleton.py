"""For state that plugins find by its class."""

from typing import Any, ClassVar


class SingletonMeta(type):
    """Only the first call of such a class makes an instance. Later ones return it, whatever their arguments."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]
