"""Memory helpers for plugins, and the guard."""

from slime.memory.guard import Guard
from slime.memory.process import available_memory, clear_memory, print_memory
from slime.memory.readings import Verdict

__all__ = ["Guard", "Verdict", "available_memory", "clear_memory", "print_memory"]
