"""The singleton metaclass, by which plugins find shared state."""

from typing import Any, ClassVar


class SingletonMeta(type):
    """Makes a class return its first instance from every later call, whatever the arguments."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]
