"""Fine-tuning Hugging Face models: loading, LoRA, chats to tokens, packing, token losses, generation and exports.

`__init__.pyi` lists the public names, and each is imported when it is first used. The submodules are private.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
