"""Riemannian Walk (Chaudhry et al., ECCV 2018) for Avalanche, and for any other loop.

``__init__.pyi`` lists the public names. They load on first use, so that ``RWalk`` does
not wait for Avalanche, nor ``rwalk-bench --help`` for torch.
"""

import lazy_loader

from ._stored.paths import register_released_modules

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_released_modules()
