"""Other exporters' series. Each module here has a table, and `scopes` to apply it to a device."""

from typing import Literal

# The modules, which are imported only when they are asked for.
Name = Literal["dcgm", "furiosa"]
