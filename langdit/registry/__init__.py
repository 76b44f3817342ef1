"""The parts that settings can choose, the metrics, and the loading of plugins. It imports no torch."""

from langdit.registry.built_in import BUILT_IN_PARTS
from langdit.registry.table import find, names, parts_of, preferred, preferring, recorded, refuse_clashes, register

__all__ = ["find", "names", "parts_of", "preferred", "preferring", "recorded", "refuse_clashes", "register"]

for _part in BUILT_IN_PARTS:
    register(_part)
