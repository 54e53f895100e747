"""Training on borrowed time. `__init__.pyi` lists the public names.

The built-in recipes in `acctrain.recipes` are public too, and so are their parts in `acctrain.files` and `acctrain.hf`.
Every other submodule is private.
"""

import lazy_loader

__version__ = "1.2.0"

# Names load on first use, so that `acctrain status` and `--help` never pay for importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("DeadlineCallback")  # Otherwise `import *` would import transformers.
